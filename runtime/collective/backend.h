#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "collective/store.h"
#include "device/accelerator.h"
#include "telemetry/telemetry.h"

namespace lockstep {

class Mpi;

struct CommunicatorOptions {
  BackendKind backend = BackendKind::Shm;
  std::string address = "127.0.0.1";  // The address at which other hosts reach this rank.
  Duration connectTimeout = 30s;
  Duration stallTimeout = 300s;  // The maximum wait for a peer that makes no progress.
  Duration linkTimeout = 4s;     // The maximum wait for a TCP acknowledgment from a peer's host.
  std::stop_token stop;          // Aborts the communicator, even while it connects.
  Telemetry* telemetry = nullptr;
  // If set, counts the communicator calls in progress, so that a watchdog can tell a rank that
  // waits for a peer from one that hangs.
  std::atomic<int>* activeCallCount = nullptr;
  Mpi* mpi = nullptr;  // Required for BackendKind::Mpi.
  // If set, the only ranks that this rank uses in point-to-point operations. The relation must be
  // symmetric. Gloo then opens only these connections and the O(log N) that collectives need, so a
  // large group connects much faster.
  std::optional<std::vector<int>> directPeers;
};

// The arguments of a backend's constructor. The store is used only during construction.
struct RendezvousContext {
  Store& store;
  std::string keyPrefix;
  int rank;
  int size;
  Device& device;
  const CommunicatorOptions& options;

  // Stores `value` under this rank's key. Peers read it with getPublishedValue().
  void publish(const std::string& value) const {
    store.set(keyPrefix + std::to_string(rank), value);
  }
  std::string getPublishedValue(int peer, TimePoint deadline) const {
    return store.get(keyPrefix + std::to_string(peer), deadline, options.stop);
  }
};

// Assigns the elements of a span to ranks. The span starts at element `offset` of a buffer of
// `totalCount` elements, of which rank r owns getEvenRange(totalCount, r, size). By default the
// span is the full buffer.
struct Partition {
  size_t offset = 0;
  size_t totalCount = 0;

  bool isFullBuffer(TypedSpan data) const { return totalCount == 0 || totalCount == data.count; }

  TypedSpan getShard(TypedSpan data, int rank, int size) const {
    const IndexRange owned = getEvenRange(std::max(totalCount, data.count), rank, size);
    const auto clamp = [&](size_t index) {
      return std::clamp(index, offset, offset + data.count) - offset;
    };
    return data[{clamp(owned.begin), clamp(owned.end)}];
  }
};

// The blocking collectives of one transport, on host memory. communicator.h documents them.
// Communicator calls them one at a time, with valid arguments, at least one element and at least
// two ranks. A backend aborts when options.stop is requested, in a way that its peers detect.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual void allReduce(TypedSpan data, Reduction reduction) = 0;
  virtual void broadcast(Bytes data, int root) = 0;
  virtual void allGather(TypedSpan data) = 0;
  virtual void reduceScatter(TypedSpan data, Reduction reduction, Partition partition) = 0;
  virtual void barrier() = 0;
  virtual void sendRecv(Transfer outgoing, Transfer incoming) = 0;

  virtual bool supportsZeroCopy() const { return false; }
  virtual void registerMemory(const SharedMemory& /*memory*/) {}
  virtual void allReduceZeroCopy(TypedSpan data, std::vector<GradientSegment>& segments) {
    allReduce(data, Reduction::Sum);
    segments.push_back({.first = data});
  }
  virtual void releaseViews() {}
  virtual void waitForPeerRelease() {}
  // Throws a failure that the backend has detected between operations.
  virtual void throwIfFailed() {}

  // Returns the payload bytes that this rank has sent.
  virtual uint64_t bytesSent() const = 0;
};

// Returns the rank at `distance` from `rank` around the ring. `distance` may be negative.
constexpr int getRingNeighbor(int rank, int distance, int size) {
  return ((rank + distance) % size + size) % size;
}

// Returns the bytes that each rank sends in a bandwidth-optimal all-reduce of `bytes`.
constexpr size_t getAllReduceBytes(size_t bytes, int size) {
  return 2 * bytes * static_cast<size_t>(size - 1) / static_cast<size_t>(size);
}

inline TypedSpan getEvenShard(TypedSpan data, int rank, int size) {
  return data[getEvenRange(data.count, rank, size)];
}

template <typename Visitor>
void forEachChunk(TypedSpan data, size_t chunkBytes, const Visitor& visitor) {
  const size_t chunkSize = chunkBytes / getElementSize(data.type);
  for (size_t begin = 0; begin < data.count; begin += chunkSize) {
    visitor(data[{begin, std::min(begin + chunkSize, data.count)}]);
  }
}

// Removes up to `maxBytes` from the front of `remaining`, and returns them.
inline Transfer takeChunk(Transfer& remaining, size_t maxBytes) {
  const Bytes chunk = remaining.bytes.first(std::min(remaining.bytes.size(), maxBytes));
  remaining.bytes = remaining.bytes.subspan(chunk.size());
  return {chunk, remaining.peer};
}

// Splits each rank's shard into chunks of `chunkBytes`, and calls `round(getChunk)` once per chunk
// index. `getChunk(rank)` returns that rank's chunk, which is empty past the end of its shard.
template <typename Round>
void forEachShardChunk(TypedSpan data, Partition partition, int size, size_t chunkBytes,
                       const Round& round) {
  const size_t chunkSize = chunkBytes / getElementSize(data.type);
  const size_t maxShardSize = std::min(
      data.count, ceilDiv(std::max(partition.totalCount, data.count), static_cast<size_t>(size)));
  for (size_t begin = 0; begin < maxShardSize; begin += chunkSize) {
    round([&](int rank) {
      const TypedSpan shard = partition.getShard(data, rank, size);
      return shard[{std::min(begin, shard.count), std::min(begin + chunkSize, shard.count)}];
    });
  }
}

}  // namespace lockstep
