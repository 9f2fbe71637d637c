#pragma once

#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <stop_token>

#include "collective/backend.h"

namespace lockstep {

class HostStaging;
class NcclBackend;
class StreamProfiler;
class WorkQueue;

// Selects the memory and the ordering of a collective.
// - No stream: the data is in host memory, and the call blocks until the result is there.
// - Stream::Compute: the data is in device memory, and later compute-stream work sees the result.
// - Stream::Comm: the data is in device memory, and the collective overlaps later compute-stream
//   work. Nothing else may use the data until waitForCommStream().
// With either stream, the collective is ordered after all earlier compute-stream work. NCCL only
// enqueues it. Other backends stage it through the host, on a background thread for Stream::Comm.
using OptionalStream = std::optional<Stream>;

// A group of ranks, and the in-place collectives between them.
//
// All ranks call the same operations in the same order, with the same counts, types and streams.
// Results are bit-identical on all ranks. Only abort() is thread-safe.
//
// When a peer dies, disconnects or exceeds a timeout, an operation throws PeerLost and leaves its
// data unspecified. The communicator is then unusable on every rank: create a new one.
class Communicator {
 public:
  // Returns once it is connected to the other ranks. `store` and `device` must outlive it.
  Communicator(Store& store, int rank, int size, Device& device, CommunicatorOptions options,
               std::string keyPrefix = "group/");
  ~Communicator();

  int rank() const { return rank_; }
  int size() const { return size_; }
  BackendKind backend() const { return options_.backend; }
  // Returns the payload bytes that this rank has sent from host memory.
  uint64_t bytesSent() const { return backend_ == nullptr ? 0 : backend_->bytesSent(); }

  void allReduce(TypedSpan data, Reduction reduction = Reduction::Sum, OptionalStream stream = {});
  void broadcast(TypedSpan data, int root, OptionalStream stream = {});
  // Copies getEvenShard(data, r, size()) from each rank r to all others.
  void allGather(TypedSpan data, OptionalStream stream = {});
  // Leaves the result in this rank's shard of `data`. The rest of `data` becomes unspecified.
  void reduceScatter(TypedSpan data, Reduction reduction = Reduction::Sum,
                     OptionalStream stream = {}, Partition partition = {});
  // On NCCL, it also waits for all enqueued work, and throws PeerLost if any of it was aborted.
  void barrier();

  // send() may block until the peer calls receive(), so two ranks that send to each other must use
  // exchange().
  void send(TypedSpan data, int to, OptionalStream stream = {});
  void receive(TypedSpan data, int from, OptionalStream stream = {});
  void exchange(TypedSpan outgoing, int to, TypedSpan incoming, int from,
                OptionalStream stream = {});
  // Runs all transfers concurrently on Stream::Comm. It requires isStreamOrdered(). The telemetry
  // records the call under the operation `telemetryLabel`.
  void batchSendRecv(std::span<const Transfer> sends, std::span<const Transfer> receives,
                     Operation telemetryLabel);

  // Runs `operation`, which may call host collectives, on a host copy of the device memory `data`,
  // and writes the copy back. It is ordered like a collective on `stream`. With one rank it is
  // skipped.
  void runOnHost(TypedSpan data, Stream stream, const std::function<void(TypedSpan)>& operation);
  // Orders later compute-stream work after all collectives on Stream::Comm.
  void waitForCommStream();
  // Blocks until `event` completes. Throws PeerLost if it depends on a collective that has failed.
  void waitForEvent(Event& event);
  // Blocks until the compute stream is idle. Throws like waitForEvent().
  void synchronize();

  // Returns true on NCCL, where collectives on device memory never involve the host, and so can be
  // captured in a CUDA graph.
  bool isStreamOrdered() const { return nccl_ != nullptr; }
  // An aborted NCCL collective completes with undefined data. enqueueAbortCheck() is a collective
  // that sets the sticky device flag *corruptFlag() unless all earlier collectives were valid on
  // all ranks, including those of communicators split from this one. It is ordered like a
  // collective on Stream::Compute. Without isStreamOrdered(), it does nothing and corruptFlag() is
  // null.
  void enqueueAbortCheck();
  const uint32_t* corruptFlag() const;
  // Returns null without isStreamOrdered(). Communicators split from this one share the profiler.
  StreamProfiler* profiler() const { return profiler_.get(); }
  // Runs `deviceCalls`. After an NCCL abort a CUDA call can block forever, and in that case this
  // terminates the process after the stall timeout.
  void runWithAbortTimeout(const std::function<void()>& deviceCalls);

  // Runs `operations` on a background thread, after all that were started earlier. A later blocking
  // call waits for them. Their data must stay untouched until the future is ready.
  std::future<void> runAsync(std::function<void(Communicator&)> operations);

  // Lets peers on this host access `memory` directly, which speeds up operations on it. All ranks
  // register memory of the same size, and then pass the same range of it to each operation.
  // `memory` must outlive its last use in an operation.
  void registerMemory(const SharedMemory& memory);
  // Returns whether peers read registered memory directly.
  bool supportsZeroCopy() const;
  // All-reduces `data` into read-only views, which replace the contents of `segments`. On shared
  // memory the views point into the ranks' registered memory, and the full sum is never copied to
  // one buffer. The views stay readable even if a peer dies.
  void allReduceZeroCopy(TypedSpan data, std::vector<GradientSegment>& segments);
  // Tells the peers that this rank has finished reading the views in `segments`. Does not block.
  void releaseViews();
  // Waits until all peers have released their views. Only then may this rank write `data` again.
  // After a failure, `data` must never be written again, since a frozen peer may resume reading it.
  void waitForPeerRelease();

  // Ranks that pass the same `color` form a new communicator, in rank order. It is aborted with
  // this one, must be destroyed before it, and reports an unresponsive peer by that peer's rank in
  // the root communicator.
  std::unique_ptr<Communicator> split(int color, std::optional<BackendKind> backend = std::nullopt);

  // Makes every pending and future operation throw PeerLost, on this rank and on its peers.
  void abort() { stop_.request_stop(); }
  // Aborts, and waits until no collective can access its data any more. Before calling it, destroy
  // all CUDA graphs that captured a collective.
  void abortAndWait();
  void throwIfFailed();
  // Disables telemetry. Call it on a communicator that a second thread uses, because the counters
  // allow only one writer thread.
  void disableTelemetry() { options_.telemetry = nullptr; }

 private:
  // Calls action(backend) after the background tasks. An exception aborts the communicator, and
  // every later call rethrows it.
  template <typename Action>
  void runChecked(const Action& action);
  template <typename Action>
  void runWithTelemetry(Operation operation, const Action& action);
  void enqueue(Operation operation, size_t bytesSent, Stream stream,
               const std::function<void(Transport&)>& call);
  HostStaging& getHostStaging();
  void checkPeer(int peer) const;

  Store& store_;
  Device& device_;
  int rank_;
  int size_;
  CommunicatorOptions options_;
  std::string keyPrefix_;
  int splitCount_ = 0;
  // Each member's rank in the root communicator. Empty unless split() created this communicator.
  std::vector<int> originalRanks_;
  std::stop_source stop_;
  std::stop_callback<std::function<void()>> forwardStop_;
  std::exception_ptr failure_;
  std::shared_ptr<StreamProfiler> profiler_;
  std::unique_ptr<HostStaging> staging_;  // Created on first use.
  std::unique_ptr<Backend> backend_;      // Null if size() is 1.
  NcclBackend* nccl_ = nullptr;           // The same object as backend_, on NCCL.
  std::unique_ptr<WorkQueue> queue_;      // Created on first use.
};

}  // namespace lockstep
