#include "fake_gpu/deferred_streams.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "base/error.h"
#include "base/process.h"
#include "base/spin.h"

namespace lockstep {
namespace {

constexpr size_t kPageBytes = 4096;

Bytes reserveAddressRange(int protection) {
  constexpr size_t kBytes = size_t{64} << 30;
  void* address =
      mmap(nullptr, kBytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) throwErrno("mmap");
  return {static_cast<std::byte*>(address), kBytes};
}

bool containsAddress(const void* address, Bytes range) {
  const auto* byte = static_cast<const std::byte*>(address);
  return std::less_equal()(range.data(), byte) && std::less()(byte, range.data() + range.size());
}

}  // namespace

GuardedMemory::GuardedMemory()
    : device_(reserveAddressRange(PROT_NONE)), pinned_(reserveAddressRange(PROT_NONE)) {
  madvise(device_.data(), device_.size(), MADV_HUGEPAGE);  // Huge pages speed up mprotect.
}

GuardedMemory::~GuardedMemory() {
  for (const Bytes range : {device_, pinned_}) munmap(range.data(), range.size());
}

std::byte* GuardedMemory::allocate(size_t bytes) {
  usedBytes_ += bytes;
  return &device_[std::exchange(deviceEnd_, deviceEnd_ + roundUp(bytes + 1, kPageBytes))];
}

std::byte* GuardedMemory::allocatePinned(size_t bytes) {
  const size_t mappedBytes = roundUp(bytes + 1, kPageBytes);
  std::byte* memory = &pinned_[std::exchange(pinnedEnd_, pinnedEnd_ + mappedBytes)];
  checkSyscall(mprotect(memory, mappedBytes, PROT_READ | PROT_WRITE), "mprotect");
  pinnedSizes_[memory] = bytes;
  return memory;
}

void GuardedMemory::free(std::byte* memory, size_t bytes) {
  madvise(memory, bytes, MADV_DONTNEED);
  if (isOnDevice(memory)) {
    usedBytes_ -= bytes;
  } else {
    mprotect(memory, bytes, PROT_NONE);
    pinnedSizes_.erase(memory);
    pinnedSnapshots_.erase(memory);
  }
}

size_t GuardedMemory::countChangedPinnedBytes() {
  size_t count = 0;
  for (const auto& [memory, bytes] : pinnedSizes_) {
    std::vector<std::byte>& snapshot = pinnedSnapshots_[memory];
    snapshot.resize(bytes);
    if (std::ranges::equal(snapshot, std::span(memory, bytes))) continue;
    for (size_t i = 0; i < bytes; ++i) {
      count += std::exchange(snapshot[i], memory[i]) == memory[i] ? 0 : 1;
    }
  }
  return count;
}

bool GuardedMemory::isOnDevice(const void* address) const {
  return containsAddress(address, device_);
}

bool GuardedMemory::isPinned(const void* address) const {
  return containsAddress(address, pinned_);
}

void GuardedMemory::setAccessible(bool isAccessible) const {
  checkSyscall(
      mprotect(device_.data(), deviceEnd_, isAccessible ? PROT_READ | PROT_WRITE : PROT_NONE),
      "mprotect");
}

class DeferredStreams::DeferredEvent final : public Event {
 public:
  explicit DeferredEvent(DeferredStreams& streams) : streams_(streams) {}

  void record(Stream stream) override {
    ensure(!streams_.isCapturing(), "the host does not wait during a graph capture");
    isComplete_ = std::make_shared<bool>(false);
    streams_.enqueue(stream, [flag = isComplete_] { *flag = true; });
  }

  bool query() override {
    return streams_.runUntil([this] { return *isComplete_; });
  }

 private:
  DeferredStreams& streams_;
  std::shared_ptr<bool> isComplete_ = std::make_shared<bool>(true);
};

class DeferredStreams::DeferredGraph final : public Graph {
 public:
  explicit DeferredGraph(DeferredStreams& streams) : streams_(streams) {}

  void launch() override {
    streams_.traceGraphLaunch();
    for (const auto& command : commands) command();
  }

  std::vector<std::function<void()>> commands;

 private:
  DeferredStreams& streams_;
};

void DeferredStreams::traceGraphLaunch() {
  static const std::string directory = getEnvOr("LOCKSTEP_FAKE_GPU_TRACE", "");
  if (directory.empty()) return;
  const std::scoped_lock lock(mutex_);
  std::ofstream(fmt::format("{}/{}.jsonl", directory, getpid()), std::ios::app)
      << fmt::format(R"({{"synchronizations": {}, "changedPinnedBytes": {}, "isDeviceBusy": {}}})"
                     "\n",
                     std::exchange(synchronizationCount_, 0), memory_.countChangedPinnedBytes(),
                     !queues_[std::to_underlying(Stream::Compute)].empty());
}

void DeferredStreams::runOrCapture(const std::function<void()>& command) {
  if (capture_ == nullptr) return command();
  capture_->push_back(command);
}

void DeferredStreams::push(Stream stream, Work work) {
  const std::scoped_lock lock(mutex_);
  queues_[std::to_underlying(stream)].push_back(std::move(work));
}

void DeferredStreams::enqueueWorkFactory(Stream stream, const std::function<Work()>& make) {
  if (isCapturing() && stream == Stream::Comm) {
    ensure(isCommForked_, "a capture forks Stream::Comm from the compute stream");
    isCommJoined_ = false;
  }
  runOrCapture([this, stream, make] { push(stream, make()); });
}

void DeferredStreams::enqueue(Stream stream, const std::function<void()>& action) {
  enqueueWorkFactory(stream, [action] {
    return [action] {
      action();
      return true;
    };
  });
}

void DeferredStreams::streamWait(Stream producer, Stream waiter) {
  if (isCapturing()) {
    isCommForked_ = isCommForked_ || waiter == Stream::Comm;
    ensure(isCommForked_, "a capture waits only for a stream that it has forked");
    isCommJoined_ = waiter == Stream::Compute;
  }
  runOrCapture([this, producer, waiter] {
    const auto hasPassed = std::make_shared<bool>(false);
    push(producer, [hasPassed] { return *hasPassed = true; });
    push(waiter, [hasPassed] { return *hasPassed; });
  });
}

std::unique_ptr<Event> DeferredStreams::makeEvent() {
  return std::make_unique<DeferredEvent>(*this);
}

std::unique_ptr<Graph> DeferredStreams::captureGraph(const std::function<void()>& calls) {
  auto graph = std::make_unique<DeferredGraph>(*this);
  capture_ = &graph->commands;
  isCommForked_ = false;
  isCommJoined_ = true;
  const std::shared_ptr<void> endCapture(nullptr, [this](void*) { capture_ = nullptr; });
  calls();
  ensure(isCommJoined_, "a capture ends with Stream::Comm joined to the compute stream");
  return graph;
}

void DeferredStreams::drain(Stream stream) {
  ensure(!isCapturing(), "the host does not wait during a graph capture");
  ++synchronizationCount_;
  sleepPollUntil(
      [&] { return runUntil([&] { return queues_[std::to_underlying(stream)].empty(); }); });
}

// One stream has priority for the whole call, so that it runs as far ahead as the ordering allows.
bool DeferredStreams::runUntil(const std::function<bool()>& isDone) {
  const std::scoped_lock lock(mutex_);
  if (isDone()) return true;
  const auto advance = [this](size_t stream) {
    std::deque<Work>& pending = queues_[stream];
    if (pending.empty() || !pending.front()()) return false;
    pending.pop_front();
    return true;
  };
  const size_t preferred = random_() / 7 % 2;
  memory_.setAccessible(true);
  while (!isDone() && (advance(preferred) || advance(1 - preferred))) {
  }
  memory_.setAccessible(false);
  return isDone();
}

}  // namespace lockstep
