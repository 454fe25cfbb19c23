#include "worker_runtime/training/safetensors.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

#include <fmt/core.h>
#include <nlohmann/json.hpp>
#include <zlib.h>

#include "ddprun/error.hpp"
#include "rendezvous/protocol/framing.hpp"
#include "rendezvous/protocol/read_count.hpp"

namespace ddprun::runtime {
namespace {

using Json = nlohmann::json;

static_assert(std::endian::native == std::endian::little);

constexpr std::size_t length_bytes = 8;
constexpr std::uint64_t longest_header = 16 << 20;
constexpr const char* metadata_key = "__metadata__";
constexpr std::string_view checksum_field = R"("crc32":")";
constexpr std::string_view zero_digits = "00000000";

std::string_view header_of(std::string_view bytes) {
  std::uint64_t length = 0;
  if (bytes.size() < length_bytes) throw Error("it is too short for a header");
  std::memcpy(&length, bytes.data(), length_bytes);
  if (length > std::min<std::uint64_t>(longest_header, bytes.size() - length_bytes))
    throw Error("it ends inside its header");
  return bytes.substr(length_bytes, length);
}

std::size_t checksum_position(std::string_view bytes) {
  const std::string_view header = header_of(bytes);
  const std::size_t field = header.find(checksum_field);
  if (field == std::string_view::npos ||
      header.size() - field < checksum_field.size() + zero_digits.size()) {
    throw Error("it has no checksum");
  }
  return length_bytes + field + checksum_field.size();
}

std::string checksum_of(std::string_view bytes) {
  const std::size_t digits = checksum_position(bytes);
  uLong checksum = 0;
  for (const std::string_view part :
       {bytes.substr(0, digits), zero_digits, bytes.substr(digits + zero_digits.size())}) {
    checksum = crc32_z(checksum, reinterpret_cast<const Bytef*>(part.data()), part.size());
  }
  return fmt::format("{:08x}", checksum);
}

template <class Read>
auto with_header(std::string_view bytes, Read read) {
  try {
    protocol::check_depth(header_of(bytes));
    return read(Json::parse(header_of(bytes)));
  } catch (const Json::exception&) {
    throw Error("its header is not valid");
  } catch (const protocol::ProtocolError& error) {
    throw Error(fmt::format("its header is not valid: {}", error.what()));
  }
}

Tensor read_tensor(const std::string& name, const Json& entry, std::string_view data) {
  using protocol::read_count;
  Tensor tensor{name};
  for (const Json& length : entry.at("shape").get_ref<const Json::array_t&>())
    tensor.shape.push_back(read_count<std::size_t>(length));
  const auto begin = read_count<std::size_t>(entry.at("data_offsets").at(0));
  const auto end = read_count<std::size_t>(entry.at("data_offsets").at(1));
  std::size_t size = sizeof(float);
  for (const std::size_t length : tensor.shape) {
    if (__builtin_mul_overflow(size, length, &size))
      throw Error("a tensor has an impossible shape");
  }
  if (entry.at("dtype") != "F32" || begin > end || end > data.size() || end - begin != size)
    throw Error("a tensor is not the float32 values that its shape promises");
  tensor.values.resize(size / sizeof(float));
  data.copy(reinterpret_cast<char*>(tensor.values.data()), size, begin);
  return tensor;
}

}  // namespace

std::string encode_safetensors(const std::vector<Tensor>& tensors, Metadata metadata) {
  metadata["crc32"] = zero_digits;
  Json entries{{metadata_key, metadata}};
  std::size_t offset = 0;
  for (const Tensor& tensor : tensors) {
    const std::size_t begin = std::exchange(offset, offset + tensor.values.size() * sizeof(float));
    entries[tensor.name] = {
        {"dtype", "F32"}, {"shape", tensor.shape}, {"data_offsets", {begin, offset}}};
  }
  std::string header = entries.dump(-1, ' ', false, Json::error_handler_t::replace);
  // Readers map the file, and want its values aligned.
  header.append((length_bytes - header.size() % length_bytes) % length_bytes, ' ');

  const std::uint64_t length = header.size();
  std::string bytes(reinterpret_cast<const char*>(&length), length_bytes);
  bytes.reserve(length_bytes + length + offset);
  bytes += header;
  for (const Tensor& tensor : tensors)
    bytes.append(reinterpret_cast<const char*>(tensor.values.data()),
                 tensor.values.size() * sizeof(float));
  return std::move(bytes.replace(checksum_position(bytes), zero_digits.size(), checksum_of(bytes)));
}

Metadata read_safetensors_metadata(std::string_view bytes) {
  return with_header(bytes,
                     [](const Json& header) { return header.at(metadata_key).get<Metadata>(); });
}

std::vector<Tensor> read_safetensors(std::string_view bytes) {
  if (bytes.substr(checksum_position(bytes), zero_digits.size()) != checksum_of(bytes))
    throw Error("its checksum does not match");
  const std::string_view data = bytes.substr(length_bytes + header_of(bytes).size());
  return with_header(bytes, [&](const Json& header) {
    std::vector<Tensor> tensors;
    std::size_t total = 0;
    for (const auto& [name, entry] : header.get_ref<const Json::object_t&>()) {
      if (name == metadata_key) continue;
      total += tensors.emplace_back(read_tensor(name, entry, data)).values.size() * sizeof(float);
      if (total > data.size()) throw Error("its tensors overlap");
    }
    return tensors;
  });
}

}  // namespace ddprun::runtime
