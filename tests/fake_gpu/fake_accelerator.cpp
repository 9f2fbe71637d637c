#include "fake_gpu/fake_accelerator.h"

#include <atomic>

#include "base/clock.h"
#include "base/error.h"
#include "device/sum_chunks.h"
#include "fake_gpu/fake_ops.h"

namespace lockstep {
namespace {

class FakeAccelerator final : public Accelerator, FakeOps::Queue {
 public:
  FakeAccelerator(std::unique_ptr<Device> cpu, size_t memoryBytes)
      : Accelerator(std::move(cpu)), memoryBytes_(memoryBytes), streams_(memory_) {}

  Memory allocate(size_t bytes) override {
    if (bytes > getFreeBytes()) throw ResourceExhausted("the GPU is out of memory");
    return wrapAllocation(memory_.allocate(bytes), bytes);
  }
  Memory allocatePinned(size_t bytes) override {
    return wrapAllocation(memory_.allocatePinned(bytes), bytes);
  }
  size_t getFreeBytes() override { return memoryBytes_ - memory_.usedBytes(); }

  void copyToDevice(ConstBytes bytes, void* destination) override {
    enqueueKernel({destination}, [=](Device& cpu) { cpu.copyToDevice(bytes, destination); });
    streams_.drain(Stream::Compute);
  }
  void copyToHost(const void* source, Bytes bytes) override {
    enqueueKernel({source}, [=](Device& cpu) { cpu.copyToHost(source, bytes); });
    streams_.drain(Stream::Compute);
  }
  void enqueueCopyToDevice(Stream stream, ConstBytes pinned, void* destination) override {
    expectPinned(pinned.data());
    const auto copy = [=](Device& cpu) { cpu.copyToDevice(pinned, destination); };
    enqueueKernel({destination}, copy, stream);
  }
  void enqueueCopyToHost(Stream stream, const void* source, Bytes pinned) override {
    expectPinned(pinned.data());
    const auto copy = [=](Device& cpu) { cpu.copyToHost(source, pinned); };
    enqueueKernel({source}, copy, stream);
  }
  void enqueueCopy(Stream stream, ConstBytes source, void* destination) override {
    const auto copy = [=](Device& cpu) { cpu.copyToDevice(source, destination); };
    enqueueKernel({source.data(), destination}, copy, stream);
  }
  void enqueueSumChunks(Stream stream, TypedSpan chunks, TypedSpan result) override {
    const auto sum = [=](Device& /*cpu*/) {
      for (size_t i = 0; i < result.count; ++i) sumChunks(Lanes<1>{i}, chunks, result);
    };
    enqueueKernel({chunks.data, result.data}, sum, stream);
  }
  void fillZero(void* destination, size_t bytes) override {
    enqueueKernel({destination}, [=](Device& cpu) { cpu.fillZero(destination, bytes); });
  }

  Ops& ops() override { return ops_; }

  void streamWait(Stream producer, Stream waiter) override {
    streams_.streamWait(producer, waiter);
  }
  std::unique_ptr<Event> makeEvent() override { return streams_.makeEvent(); }
  std::unique_ptr<Graph> captureGraph(const std::function<void()>& queue) override {
    return streams_.captureGraph(queue);
  }
  void writeTimestamp(Stream stream, int64_t* nanoseconds) override {
    expectPinned(nanoseconds);
    streams_.enqueue(stream, [=] { *nanoseconds = Clock::now().time_since_epoch() / 1ns; });
  }
  std::unique_ptr<Transport> makeTransport() override {
    return makeFakeTransport(streams_, host());
  }
  void writeToken(AbortGuard* guard, const uint32_t* isAborted) override {
    expectPinned(isAborted);
    streams_.enqueue(Stream::Comm, [=] {
      guard->writeToken(std::atomic_ref(*const_cast<uint32_t*>(isAborted)).load() != 0);
    });
  }
  void checkToken(AbortGuard* guard, int rankCount) override {
    streams_.enqueue(Stream::Comm, [=] { guard->checkToken(rankCount); });
  }

 private:
  Memory wrapAllocation(std::byte* memory, size_t bytes) {
    ensure(!streams_.isCapturing(), "graph capture does not allocate");
    return {memory, [this, bytes](std::byte* address) {
              for (const Stream stream : {Stream::Compute, Stream::Comm}) streams_.drain(stream);
              memory_.free(address, bytes);
            }};
  }

  void enqueueOp(FakeOps::Pointers devicePointers, const std::function<void(Ops&)>& op) override {
    enqueueKernel(devicePointers, [op](Device& cpu) { op(cpu.ops()); });
  }

  bool isOnDevice(const void* address) const override { return memory_.isOnDevice(address); }

  void expectPinned(const void* address) const override {
    ensure(memory_.isPinned(address), "host memory that a stream accesses is pinned");
  }

  void enqueueKernel(std::initializer_list<const void*> pointers,
                     const std::function<void(Device&)>& kernel, Stream stream = Stream::Compute) {
    for (const void* pointer : pointers) {
      ensure(pointer == nullptr || memory_.isOnDevice(pointer),
             "kernel arguments point to device memory");
    }
    streams_.enqueue(stream, [this, kernel] {
      host().setThreadCount(1);  // The thread that waits for a result computes it.
      kernel(host());
    });
  }

  size_t memoryBytes_;
  GuardedMemory memory_;
  DeferredStreams streams_;
  FakeOps ops_{*this};
};

}  // namespace

std::unique_ptr<Accelerator> makeFakeAccelerator(std::unique_ptr<Device> host, size_t memoryBytes) {
  return std::make_unique<FakeAccelerator>(std::move(host), memoryBytes);
}

}  // namespace lockstep
