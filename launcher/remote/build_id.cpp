#include "launcher/remote/build_id.hpp"

#include <elf.h>
#include <link.h>

#include <bit>
#include <span>

#include "rendezvous/base/text.hpp"

namespace ddprun {

// The linker computes it, and the program is the first object in the list.
std::string build_id() {
  const auto find_note = [](dl_phdr_info* program, std::size_t /*size*/, void* found) {
    for (const ElfW(Phdr) & segment : std::span(program->dlpi_phdr, program->dlpi_phnum)) {
      const auto padded = [](std::size_t size) { return (size + 3) / 4 * 4; };
      const ElfW(Addr) end = program->dlpi_addr + segment.p_vaddr + segment.p_memsz;
      for (ElfW(Addr) at = end - segment.p_memsz; segment.p_type == PT_NOTE && at < end;) {
        const auto* const note = std::bit_cast<const ElfW(Nhdr)*>(at);
        at += sizeof(*note) + padded(note->n_namesz);
        if (note->n_type == NT_GNU_BUILD_ID)
          *static_cast<std::string*>(found) =
              to_hex({std::bit_cast<const char*>(at), note->n_descsz});
        at += padded(note->n_descsz);
      }
    }
    return 1;
  };
  std::string id;
  dl_iterate_phdr(find_note, &id);
  return id;
}

}  // namespace ddprun
