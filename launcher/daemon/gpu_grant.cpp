#include "launcher/daemon/gpu_grant.hpp"

#include <algorithm>
#include <map>

#include <fmt/core.h>

#include "agent/accelerators/vendor.hpp"
#include "rendezvous/base/formatting.hpp"

namespace ddprun {
namespace {

std::vector<service::GpuSlot> allowed_slots(const std::vector<service::GpuSlot>& slots,
                                            const std::string& list) {
  std::vector<service::GpuSlot> allowed;
  for (const std::string& field : split(list, ',')) {
    const std::string_view entry = trim(field);
    const auto slot = std::ranges::find_if(slots, [&](const service::GpuSlot& each) {
      return each.entry == entry || (entry.starts_with("GPU-") && each.identity.starts_with(entry));
    });
    if (slot != slots.end() &&
        std::ranges::count(allowed, slot->entry, &service::GpuSlot::entry) == 0) {
      allowed.push_back(*slot);
    }
  }
  return allowed;
}

}  // namespace

GpuGrant grant_gpus(const service::Offer& offer, const service::GpuRequest& request) {
  const std::vector<service::GpuSlot>& slots = offer.gpus;
  if (request.wants_none || (!request.wants_gpus() && !request.insists)) return {};
  if (slots.empty() && !offer.trouble.empty()) {
    return {.refusal = fmt::format("has no GPU that works: {}; see {} there, or give "
                                   "--device cpu",
                                   offer.trouble, gpu_vendor().status_tool())};
  }
  if (slots.empty() && !request.insists) return {};

  const std::vector<service::GpuSlot> usable =
      request.allowed ? allowed_slots(slots, *request.allowed) : slots;
  GpuGrant grant;
  std::map<std::string, std::vector<std::string>> by_holder;
  if (!offer.trouble.empty()) grant.warnings.push_back(offer.trouble);
  for (const service::GpuSlot& slot : usable) {
    if (!slot.holder.empty()) {
      by_holder[slot.holder].push_back(slot.entry);
    } else if (!slot.fault.empty()) {
      grant.warnings.push_back(slot.fault);
    } else if (!request.count || std::ssize(grant.gpus) < *request.count) {
      grant.gpus.push_back(slot);
    }
  }
  const int needed = request.count.value_or(1);
  if (std::ssize(grant.gpus) >= needed) {
    if (request.count) grant.warnings.clear();
    return grant;
  }

  std::string refusal = fmt::format(
      "has {} of {} free{}, and the job needs {}", grant.gpus.size(),
      counted(std::ssize(usable), "GPU"),
      request.allowed ? fmt::format(" within {}", gpu_vendor().visibility_variable()) : "", needed);
  for (const std::string& warning : grant.warnings) refusal += "; " + warning;
  for (const auto& [holder, entries] : by_holder) {
    refusal += fmt::format("; job {} holds GPU {}", holder, join(entries, ","));
  }
  return {.refusal = refusal, .is_busy = !by_holder.empty()};
}

}  // namespace ddprun
