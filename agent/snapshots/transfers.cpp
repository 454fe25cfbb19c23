#include "agent/snapshots/transfers.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "rendezvous/net/background.hpp"

namespace ddprun::snapshots {

void Transfers::send(std::vector<Piece> pieces, const net::Endpoint& to,
                     const Credentials& credentials, Done done) {
  const auto sending = outgoing_.emplace(outgoing_.end());
  sending->pieces = std::move(pieces);
  sending->done = std::move(done);
  sending->call.emplace(loop_, to, credentials, false,
                        [this, sending](std::unique_ptr<PeerLink> link) {
                          sending->link = std::move(link);
                          if (sending->link) {
                            offer(sending);
                          } else {
                            finish(sending, std::nullopt);
                          }
                        });
}

void Transfers::offer(Outgoing sending) {
  Offer offered;
  for (const Piece& piece : sending->pieces) offered.pieces.push_back(piece.manifest);
  sending->link->read({[this, sending](Message message) {
                         if (const auto* const want = std::get_if<Want>(&message)) {
                           on_want(*sending, *want);
                         } else if (auto* const receipt = std::get_if<Receipt>(&message)) {
                           finish(sending, std::move(*receipt));
                         }
                       },
                       [this, sending] { finish(sending, std::nullopt); }});
  sending->link->send(offered);
}

void Transfers::on_want(Sending& sending, const Want& want) {
  std::map<std::string, std::string_view> bytes;
  for (const Piece& piece : sending.pieces) {
    for (const PartPointer& part : piece.parts) bytes[part->name.digest] = part->bytes();
  }
  for (const std::string& digest : want.digests) sending.unsent.push_back(bytes[digest]);
  pump(sending);
}

// A little at a time, so that the agent stays quick to answer.
void Transfers::pump(Sending& sending) {
  constexpr std::size_t chunk = std::size_t{256} << 10;
  if (sending.unsent.empty()) return;
  std::string_view& rest = sending.unsent.front();
  sending.link->stream().write(rest.substr(0, chunk));
  rest.remove_prefix(std::min(chunk, rest.size()));
  if (rest.empty()) sending.unsent.pop_front();
  sending.link->stream().when_sent([this, &sending] { pump(sending); });
}

void Transfers::finish(Outgoing sending, std::optional<Receipt> receipt) {
  const Done done = std::move(sending->done);
  outgoing_.erase(sending);
  done(std::move(receipt));
}

void Transfers::receive(std::unique_ptr<PeerLink> link) {
  const auto receiving = incoming_.emplace(incoming_.end());
  receiving->link = std::move(link);
  receiving->link->read({[this, receiving](Message message) {
                           if (auto* const offered = std::get_if<Offer>(&message))
                             on_offer(receiving, std::move(*offered));
                         },
                         [this, receiving] { incoming_.erase(receiving); }});
}

void Transfers::on_offer(Incoming receiving, Offer offered) {
  receiving->manifests = std::move(offered.pieces);
  receiving->gap = store_.gap_for(receiving->manifests);
  if (!receiving->gap.problem.empty()) {
    receiving->link->send(
        Receipt{"the node that was to take it refuses: " + receiving->gap.problem});
    return;
  }
  Want want;
  for (const Part& part : receiving->gap.missing) want.digests.push_back(part.name.digest);
  receiving->link->read(
      {.on_message = [](const Message&) {},
       .on_closed = [this, receiving] { incoming_.erase(receiving); },
       .on_bytes = [this, receiving](std::string_view bytes) { on_bytes(receiving, bytes); }});
  receiving->link->send(want);
  on_bytes(receiving, {});
}

void Transfers::on_bytes(Incoming receiving, std::string_view bytes) {
  const std::vector<Part>& parts = receiving->gap.missing;
  for (; receiving->part < parts.size(); ++receiving->part, receiving->offset = 0) {
    const Part& part = parts[receiving->part];
    const std::size_t size =
        bytes.copy(part.buffer->data() + receiving->offset, part.name.size - receiving->offset);
    bytes.remove_prefix(size);
    receiving->offset += size;
    if (receiving->offset < part.name.size) return;
  }
  receiving->link->read({[](const Message&) {}, [this, receiving] { incoming_.erase(receiving); }});
  const auto verify = [parts] {
    return std::ranges::all_of(
        parts, [](const Part& part) { return digest_of(part.bytes()) == part.name.digest; });
  };
  net::run_in_background(loop_, receiving->lifetime, verify,
                         [this, receiving](bool is_intact) { keep(*receiving, is_intact); });
}

void Transfers::keep(Receiving& receiving, bool is_intact) {
  if (is_intact) store_.fill(std::move(receiving.gap), receiving.manifests, is_own_);
  receiving.link->send(Receipt{is_intact ? "" : "it was damaged on its way"});
}

}  // namespace ddprun::snapshots
