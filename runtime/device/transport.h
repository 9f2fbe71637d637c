#pragma once

#include <string>

#include "base/typed_span.h"

namespace lockstep {

// A message to or from the rank `peer`.
struct Transfer {
  Bytes bytes;
  int peer = 0;
};

inline TypedSpan asTypedSpan(Bytes bytes) {
  return {bytes.data(), bytes.size(), DType::U8};
}

// The NCCL interface: collectives on device memory, enqueued on Stream::Comm. Reductions
// are sums, of any type but the 16-bit ones.
//
// No call waits for a peer. After each call, poll pollReady() until it returns true. An operation
// whose peer is lost may never complete. After abort(), operations complete with undefined results.
class Transport {
 public:
  virtual ~Transport() = default;

  // One rank creates the ID, and every rank passes it to initialize().
  virtual std::string createUniqueId() = 0;
  virtual void initialize(const std::string& uniqueId, int rank, int size) = 0;

  // `result` may be input.data.
  virtual void allReduce(TypedSpan input, std::byte* result) = 0;
  // reduceScatter and allGather operate in place. Rank r owns shards[r]. The shards are
  // consecutive, and may be empty.
  virtual void reduceScatter(std::span<const TypedSpan> shards) = 0;
  virtual void allGather(std::span<const TypedSpan> shards) = 0;
  virtual void broadcast(Bytes data, int root) = 0;
  // Runs all transfers concurrently. Transfers between two ranks are matched in list order, and
  // empty ones are skipped.
  virtual void sendRecv(std::span<const Transfer> sends, std::span<const Transfer> receives) = 0;

  // Returns whether the last call has been enqueued. Throws PeerLost after an error or an abort.
  // Any thread may call pollReady() and abort().
  virtual bool pollReady() = 0;
  virtual void abort() = 0;
  // Waits, for a bounded time, until the transport can enqueue nothing more. Call it after abort(),
  // and after destroying every graph that captured a call.
  virtual void waitForAbort() = 0;
};

}  // namespace lockstep
