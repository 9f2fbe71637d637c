#pragma once

#include <functional>

#include "device/abort_guard.h"
#include "device/device.h"
#include "device/transport.h"

namespace lockstep {

// The two streams of a GPU. Only Accelerator::streamWait orders work between them.
enum class Stream : uint8_t {
  Compute,  // Runs the calls of Device and Ops.
  Comm,     // Runs collectives.
};

// A CUDA event: a position in a stream that the host can poll.
class Event {
 public:
  virtual ~Event() = default;

  // Captures all work that has been enqueued on `stream`.
  virtual void record(Stream stream) = 0;
  // Returns true if the work captured by record() has completed. Any thread may call it.
  virtual bool query() = 0;
};

// An instantiated CUDA graph. It may be destroyed while it runs.
class Graph {
 public:
  virtual ~Graph() = default;

  // Enqueues the graph on the compute stream.
  virtual void launch() = 0;
};

// A GPU: a device with its own memory, which executes calls asynchronously.
class Accelerator : public Device {
 public:
  // `host` is the CPU device.
  explicit Accelerator(std::unique_ptr<Device> host) : host_(std::move(host)) {}

  Accelerator* accelerator() final { return this; }
  // One step runs and one is queued, so the GPU stays busy while the host prepares a third.
  size_t slotCount() const final { return 3; }
  void copyToDeviceAsync(ConstBytes pinned, void* destination) final {
    enqueueCopyToDevice(Stream::Compute, pinned, destination);
  }
  void copyToHostAsync(const void* source, Bytes pinned) final {
    enqueueCopyToHost(Stream::Compute, source, pinned);
  }
  void reduce(Reduction reduction, int averageDivisor, std::span<const TypedSpan> sources,
              std::span<const TypedSpan> destinations) final {
    host_->reduce(reduction, averageDivisor, sources, destinations);
  }

  virtual size_t getFreeBytes() = 0;

  // Makes future work on `waiter` wait for all work that has been enqueued on `producer`.
  virtual void streamWait(Stream producer, Stream waiter) = 0;
  virtual std::unique_ptr<Event> makeEvent() = 0;
  virtual void enqueueCopyToDevice(Stream stream, ConstBytes pinned, void* destination) = 0;
  virtual void enqueueCopyToHost(Stream stream, const void* source, Bytes pinned) = 0;
  // Copies between two ranges of device memory that do not overlap.
  virtual void enqueueCopy(Stream stream, ConstBytes source, void* destination) = 0;
  // Adds the consecutive chunks of `chunks`, each of result.count elements, in order and in fp32.
  // Both spans are F32 or BF16, in device memory. With a single chunk this converts the type.
  virtual void enqueueSumChunks(Stream stream, TypedSpan chunks, TypedSpan result) = 0;
  // Writes the GPU's clock to `nanoseconds`, which is in pinned memory.
  virtual void writeTimestamp(Stream stream, int64_t* nanoseconds) = 0;

  // Captures the calls that `enqueue` makes, instead of executing them. `enqueue` must have run
  // once before, and must not block or allocate. If it uses the communication stream, it must fork
  // that stream from the compute stream and join it again.
  virtual std::unique_ptr<Graph> captureGraph(const std::function<void()>& enqueue) = 0;

  virtual std::unique_ptr<Transport> makeTransport() = 0;
  // These run the AbortGuard functions of the same names on the communication stream. `isAborted`
  // is in pinned memory, and is read when the kernel executes.
  virtual void writeToken(AbortGuard* guard, const uint32_t* isAborted) = 0;
  virtual void checkToken(AbortGuard* guard, int rankCount) = 0;

 protected:
  Device& host() const { return *host_; }

 private:
  std::unique_ptr<Device> host_;
};

}  // namespace lockstep
