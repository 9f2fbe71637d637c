#pragma once

#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/file_descriptor.h"
#include "base/memory.h"

namespace gloo::transport {
class Context;
class Pair;
}  // namespace gloo::transport

// Every Gloo call, and every workaround for a defect of Gloo, is in gloo_connection.cpp.
namespace lockstep {

// One rank's gloo::transport::Context, on the process-wide TCP device for `address`.
class GlooContext {
 public:
  GlooContext(const std::string& address, int rank, int size);

  // Wakes Gloo's event loop every 200 us, which speeds up connecting and closing, until the
  // returned handle is destroyed.
  std::shared_ptr<void> acquireFastPolling() const;

 private:
  friend class GlooConnection;
  class EventLoop;

  EventLoop& loop_;
  std::shared_ptr<gloo::transport::Context> context_;
};

// A Gloo pair in synchronous mode, where the calling thread does the I/O: a handoff to Gloo's event
// thread costs several times as much as a small message.
class GlooConnection {
 public:
  enum class ReceiveStatus : uint8_t { Received, Disconnected, SizeMismatch };

  GlooConnection(const GlooContext& context, int peer);
  ~GlooConnection();

  // Returns the address to pass to the peer's connect().
  std::vector<char> getAddress() const;
  // Returns false on an error, at `deadline`, or once a stop is requested.
  bool connect(const std::vector<char>& peerAddress, TimePoint deadline,
               const std::stop_token& stop);
  // Returns a duplicate of the pair's socket after connect(). Use it to poll, abort and set
  // options.
  const FileDescriptor& socket() const { return socket_; }

  // Returns the largest chunk whose send cannot block once the socket polls as writable.
  static size_t getMaxChunkBytes();
  // Both calls transfer one chunk of a message of `messageBytes`. send() returns false if the
  // connection is lost. The first chunk that is sent must be the largest.
  bool send(Bytes chunk, size_t messageBytes);
  ReceiveStatus receive(Bytes chunk, size_t messageBytes);

 private:
  struct State;

  std::shared_ptr<State> state_;
  FileDescriptor socket_;
  bool hasSent_ = false;
};

}  // namespace lockstep
