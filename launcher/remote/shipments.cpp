#include "launcher/remote/shipments.hpp"

#include <filesystem>

#include <fmt/core.h>

#include "launcher/remote/filter.hpp"
#include "launcher/remote/sync_source.hpp"
#include "rendezvous/base/formatting.hpp"
#include "rendezvous/net/background.hpp"

namespace ddprun {
namespace {

// Unlike the prefix, which may be /usr or a whole Python environment, these hold only ddprun.
Shipments::Parcel pack_installation(const Installation& installation) {
  const std::filesystem::path prefix = installation.libexec.parent_path().parent_path();
  std::vector<std::string> words{"tar",         "--create",      "--use-compress-program=gzip -1",
                                 "--file=-",    "--dereference", "--exclude=__pycache__",
                                 "--directory", prefix,          "bin/ddprun"};
  for (const char* part : {"libexec/ddprun", "lib/ddprun"}) {
    if (std::filesystem::exists(prefix / part)) words.emplace_back(part);
  }
  Shipments::Parcel parcel{run_filter(words)};
  const std::string line = run_filter({"sha256sum"}, parcel.bytes);
  parcel.sha256 = line.substr(0, line.find(' '));
  return parcel;
}

}  // namespace

void Shipments::request(net::EventLoop& loop, const std::optional<std::vector<int>>& indices,
                        Ready ready) {
  Entry& entry = entries_[indices];
  if (entry.parcel) {
    loop.mailbox()([ready = std::move(ready), parcel = entry.parcel] { ready(parcel); });
    return;
  }
  entry.waiting.push_back(std::move(ready));
  if (entry.waiting.size() > 1) return;
  const auto pack = [installation = installation_, sync = sync_, indices]() -> Parcel {
    try {
      return indices && sync ? Parcel{pack_files(*sync, *indices)}
                             : pack_installation(installation);
    } catch (const std::exception& error) {
      return {.problem = error.what()};
    }
  };
  net::run_in_background(loop, lifetime_, pack, [&entry](Parcel parcel) {
    const auto packed = entry.parcel = std::make_shared<const Parcel>(std::move(parcel));
    for (const Ready& each : std::exchange(entry.waiting, {})) each(packed);
  });
}

std::string Shipments::note_start(const std::string& host, const Parcel& parcel,
                                  std::optional<std::size_t> files) {
  if (std::exchange(total_, total_ + parcel.bytes.size()) == sent_)
    next_progress_ = Clock::now() + 1s;
  if (!announced_.insert(&parcel).second) return {};
  return fmt::format("sending {} ({}) to {}, and to any other host that lacks {}",
                     files ? counted(static_cast<std::int64_t>(*files), "file") : "ddprun itself",
                     size_text(parcel.bytes.size()), host, files > 1 ? "them" : "it");
}

std::string Shipments::note_progress(std::size_t bytes) {
  sent_ += bytes;
  if (Clock::now() < next_progress_ || sent_ == total_) return {};
  next_progress_ = Clock::now() + 2s;
  return fmt::format("sent {} of {}", size_text(sent_), size_text(total_));
}

std::string Shipments::note_folder(const std::string& host, const launcher_link::Synced& synced) {
  if (!folders_.insert(synced.folder).second) return {};
  const auto some_of = [](const std::vector<std::string>& paths) {
    constexpr std::size_t most = 3;
    const std::vector<std::string> first(
        paths.begin(), paths.begin() + static_cast<std::ptrdiff_t>(std::min(most, paths.size())));
    return printable(join(first, ", "), 120) +
           (paths.size() > most ? fmt::format(" and {} more", paths.size() - most) : "");
  };
  std::string text =
      fmt::format("on {}, the job runs in {}, and what it writes there stays", host, synced.folder);
  if (synced.inherited > 0)
    text += fmt::format("; it has {} that earlier jobs wrote", counted(synced.inherited, "file"));
  if (!synced.rewritten.empty())
    text += ", among them their version of " + some_of(synced.rewritten);
  if (!synced.linked.empty())
    text += fmt::format("; too large to copy, and so shared with them if rewritten in place: {}",
                        some_of(synced.linked));
  return text;
}

}  // namespace ddprun
