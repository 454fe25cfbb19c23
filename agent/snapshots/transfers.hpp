#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/snapshots/peer_link.hpp"
#include "agent/snapshots/piece_store.hpp"

namespace ddprun::snapshots {

// Sends pieces to other agents and takes theirs into the store. Parts that the receiver has
// already do not travel. Destroying it cancels all transfers.
class Transfers {
 public:
  // The receiver's word, or nothing if the connection failed.
  using Done = std::function<void(std::optional<Receipt>)>;

  Transfers(net::EventLoop& loop, PieceStore& store, std::function<bool(int rank)> is_own)
      : loop_(loop), store_(store), is_own_(std::move(is_own)) {}

  void send(std::vector<Piece> pieces, const net::Endpoint& to, const Credentials& credentials,
            Done done);
  void receive(std::unique_ptr<PeerLink> link);

 private:
  struct Sending {
    std::vector<Piece> pieces;
    Done done;
    std::optional<PeerCall> call;
    std::unique_ptr<PeerLink> link;
    std::list<std::string_view> unsent;
  };
  struct Receiving {
    std::unique_ptr<PeerLink> link;
    std::vector<Manifest> manifests;
    PieceStore::Gap gap;
    std::size_t part = 0;  // where the next byte goes
    std::uint64_t offset = 0;
    net::Lifetime lifetime;
  };
  using Outgoing = std::list<Sending>::iterator;
  using Incoming = std::list<Receiving>::iterator;

  void offer(Outgoing sending);
  void on_want(Sending& sending, const Want& want);
  void pump(Sending& sending);
  void finish(Outgoing sending, std::optional<Receipt> receipt);

  void on_offer(Incoming receiving, Offer offered);
  void on_bytes(Incoming receiving, std::string_view bytes);
  void keep(Receiving& receiving, bool is_intact);

  net::EventLoop& loop_;
  PieceStore& store_;
  std::function<bool(int rank)> is_own_;
  std::list<Sending> outgoing_;
  std::list<Receiving> incoming_;
};

}  // namespace ddprun::snapshots
