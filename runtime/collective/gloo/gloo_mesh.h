#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "base/error.h"
#include "collective/backend.h"
#include "collective/gloo/gloo_connection.h"

namespace lockstep {

// A TCP connection to each peer, with timeouts and abort. With options.directPeers, it connects
// only to those peers and to the ranks at a power-of-two distance around the ring.
class GlooMesh {
 public:
  // Receives each chunk of an incoming message, with its byte offset in the message.
  using ChunkHandler = std::function<void(size_t offset, Bytes chunk)>;

  explicit GlooMesh(const RendezvousContext& context);
  ~GlooMesh();

  // Sends and receives concurrently. With a `handler`, `incoming` gives only the size: each chunk
  // arrives in a cache-resident buffer, and the handler may write to the same range of `outgoing`.
  void sendRecv(Transfer outgoing, Transfer incoming, const ChunkHandler& handler = nullptr);

  uint64_t bytesSent() const { return bytesSent_; }

  // Closes all connections. Any thread may call it.
  void shutdown() const;
  // Blocks for `timeout`, or throws PeerLost as soon as a connection closes. Thread-safe.
  void pollForDisconnect(Duration timeout) const;
  // Waits up to `timeout` until every peer has called closeGracefully() or has disconnected. The
  // connections must carry no other data.
  void closeGracefully(Duration timeout) const;

 private:
  struct Readiness {
    bool canSend = false;
    bool canReceive = false;
  };

  void connect(const RendezvousContext& context);
  void setStallTimeout(Duration timeout);
  void handshake();
  // Returns -1, which poll() ignores, if there is no connection to `peer`.
  int getSocket(int peer) const;
  int findUnreachablePeer(Duration timeout) const;
  void watchLinks(const std::stop_token& stop);
  Readiness waitForReadiness(int sendPeer, int receivePeer);
  void sendChunk(int peer, Bytes chunk, size_t messageBytes);
  void receiveChunk(int peer, Bytes chunk, size_t messageBytes);
  PeerLost diagnoseLoss(int peer, TimePoint waitStartTime) const;

  Duration stallTimeout_{};
  Duration linkTimeout_;
  std::vector<int> peers_;          // In connection order.
  std::vector<size_t> chunkBytes_;  // By rank. Both ends of a connection have the same value.
  GlooContext gloo_;
  std::shared_ptr<void> fastPolling_;  // Held while connecting and while closing.
  std::vector<std::optional<GlooConnection>> connections_;  // By rank.
  Mapping chunkBuffer_;
  uint64_t bytesSent_ = 0;

  std::optional<std::stop_callback<std::function<void()>>> onStop_;
  std::jthread linkWatcher_;
};

}  // namespace lockstep
