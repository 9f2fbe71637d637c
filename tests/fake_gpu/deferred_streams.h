#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <random>

#include "device/accelerator.h"

namespace lockstep {

// Allocates device memory and pinned memory. Accessing device memory raises SIGSEGV unless a stream
// is running.
class GuardedMemory {
 public:
  GuardedMemory();
  ~GuardedMemory();

  std::byte* allocate(size_t bytes);  // No address is used twice.
  std::byte* allocatePinned(size_t bytes);
  void free(std::byte* memory, size_t bytes);
  size_t usedBytes() const { return usedBytes_; }

  bool isOnDevice(const void* address) const;
  bool isPinned(const void* address) const;
  void setAccessible(bool isAccessible) const;
  // Returns how many bytes of pinned memory have changed since the previous call.
  size_t countChangedPinnedBytes();

 private:
  Bytes device_;
  Bytes pinned_;
  size_t deviceEnd_ = 0;
  size_t pinnedEnd_ = 0;
  size_t usedBytes_ = 0;
  std::map<std::byte*, size_t> pinnedSizes_;
  std::map<std::byte*, std::vector<std::byte>> pinnedSnapshots_;
};

// Lazy streams: queued work runs only when the host waits for a result, and only until that result
// is ready. The streams interleave at random wherever no streamWait() orders them.
//
// If LOCKSTEP_FAKE_GPU_TRACE names a directory, each graph launch appends a JSON line to a file
// there, with the host's stream synchronizations and pinned writes since the previous launch.
class DeferredStreams {
 public:
  // One entry of a stream's queue. It returns false if it is blocked, and is then polled again.
  using Work = std::function<bool()>;

  explicit DeferredStreams(GuardedMemory& memory) : memory_(memory) {}

  // Queues the Work that `make` returns. In a captured graph, `make` is called at each launch.
  void enqueueWorkFactory(Stream stream, const std::function<Work()>& make);
  void enqueue(Stream stream, const std::function<void()>& action);
  void streamWait(Stream producer, Stream waiter);
  std::unique_ptr<Event> makeEvent();
  std::unique_ptr<Graph> captureGraph(const std::function<void()>& calls);
  // Blocks until `stream` is empty, even if a collective in it waits for another rank.
  void drain(Stream stream);
  bool isCapturing() const { return capture_ != nullptr; }
  bool isOnDevice(const void* address) const { return memory_.isOnDevice(address); }

 private:
  class DeferredEvent;
  class DeferredGraph;

  void runOrCapture(const std::function<void()>& command);
  void push(Stream stream, Work work);
  bool runUntil(const std::function<bool()>& isDone);
  void traceGraphLaunch();

  GuardedMemory& memory_;
  std::mutex mutex_;
  std::array<std::deque<Work>, 2> queues_;
  std::minstd_rand random_{1};

  std::vector<std::function<void()>>* capture_ = nullptr;
  bool isCommForked_ = false;
  bool isCommJoined_ = true;
  size_t synchronizationCount_ = 0;  // Since the previous graph launch.
};

}  // namespace lockstep
