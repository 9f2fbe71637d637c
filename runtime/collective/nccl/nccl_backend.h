#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "collective/gloo/gloo_mesh.h"
#include "device/accelerator.h"

namespace lockstep {

// NCCL has no 16-bit integers, and BF16 is never reduced.
constexpr bool canNcclSum(DType type) {
  return getElementSize(type) != 2;
}

// The backend for GPUs. It calls NCCL through the device's Transport interface. Collectives on
// device memory go through enqueue(). The Backend overrides, which take host memory, are in
// nccl_host_collectives.cpp.
//
// NCCL does not always detect the loss of a peer. So ranks also hold idle TCP connections to each
// other, and a watchdog thread aborts NCCL when one of them closes.
class NcclBackend final : public Backend {
 public:
  // On a failure, the backend calls stopOnFailure.request_stop(). `stopOnFailure` must be the
  // source of context.options.stop.
  NcclBackend(const RendezvousContext& context, std::stop_source stopOnFailure);
  ~NcclBackend() override;

  void allReduce(TypedSpan data, Reduction reduction) override;
  void broadcast(Bytes data, int root) override;
  void allGather(TypedSpan data) override;
  void reduceScatter(TypedSpan data, Reduction reduction, Partition partition) override;
  void barrier() override;
  void sendRecv(Transfer outgoing, Transfer incoming) override;
  void throwIfFailed() override;
  uint64_t bytesSent() const override { return bytesSent_; }

  // Makes one Transport call on device memory, and returns once it is enqueued on Stream::Comm.
  void enqueue(const std::function<void(Transport&)>& call);
  std::vector<TypedSpan> getShards(TypedSpan data, Partition partition = {}) const;
  // Once enqueue() has been called, a failure of this backend first fails `parent`. So the parent's
  // abort check covers this backend's collectives too.
  void setParent(NcclBackend& parent) { parent_ = &parent; }

  // See the Communicator methods of the same names. Here, enqueueAbortCheck() runs on Stream::Comm
  // and does not make the compute stream wait for the check.
  void enqueueAbortCheck();
  const uint32_t* corruptFlag() const { return &guards_[static_cast<size_t>(rank_)].isCorrupt; }
  void waitForEvent(Event& event, int peer = PeerLost::kNoRank);
  void runWithAbortTimeout(const std::function<void()>& deviceCalls);
  void abortAndWait();

 private:
  static constexpr size_t kStagingBytes = size_t{4} << 20;

  void callTransport(const std::function<void(Transport&)>& call);
  void waitUntil(int peer, const std::function<bool()>& isDone);
  void runWatchdog(const std::stop_token& stop);
  void fail(const std::exception_ptr& cause);
  void exitIfAbortTimedOut(TimePoint waitStartTime) const;

  TypedSpan getHostStagingSpan(size_t count, DType type) const;
  TypedSpan getDeviceStagingSpan(TypedSpan staged) const;
  void runOnDevice(TypedSpan staged, const std::function<void(Transport&, TypedSpan)>& collective);
  void sendRecvChunk(Transfer outgoing, Transfer incoming);
  void waitAndCheckGuard(int guardRank, int peer);

  int rank_;
  int size_;
  Duration stallTimeout_;
  std::stop_source stopOnFailure_;
  Accelerator& device_;
  GlooMesh livenessConnections_;
  PinnedArray<std::byte> hostStaging_;
  DeviceArray<std::byte> deviceStaging_;
  // Entry r detects an aborted sendRecv() with rank r. Entry rank_ detects aborted collectives.
  DeviceArray<AbortGuard> guards_;
  PinnedArray<uint32_t> isAborted_;
  PinnedArray<uint32_t> isGuardCorrupt_;
  std::unique_ptr<Event> event_;
  std::unique_ptr<Transport> transport_;  // Destroyed before the memory that its operations use.
  uint64_t bytesSent_ = 0;

  std::atomic<NcclBackend*> parent_ = nullptr;
  std::atomic<bool> hasEnqueued_ = false;
  std::atomic<int> timedCallDepth_ = 0;  // The number of active runWithAbortTimeout calls.
  std::once_flag failOnce_;
  std::exception_ptr failure_;
  std::atomic<bool> hasFailed_ = false;
  std::jthread watchdog_;
};

}  // namespace lockstep
