#pragma once

#include "device/accelerator.h"
#include "device/cuda/handles.h"

namespace lockstep::cuda {

// The memory, streams and graphs of one NVIDIA GPU. A subclass in ops/cuda/module.cpp implements
// ops().
class CudaDevice : public Accelerator {
 public:
  // Defined in cuda_device.cpp.
  CudaDevice(int index, std::unique_ptr<Device> host);
  Memory allocate(size_t bytes) override;
  Memory allocatePinned(size_t bytes) override;
  size_t getFreeBytes() override;
  void copyToDevice(ConstBytes host, void* destination) override;
  void copyToHost(const void* source, Bytes host) override;
  void enqueueCopy(Stream stream, ConstBytes source, void* destination) override;
  void fillZero(void* destination, size_t bytes) override;
  void streamWait(Stream producer, Stream waiter) override;
  std::unique_ptr<Event> makeEvent() override;
  std::unique_ptr<Graph> captureGraph(const std::function<void()>& enqueue) override;

  // Defined in nccl_transport.cpp.
  std::unique_ptr<Transport> makeTransport() override;

  // Defined in copies.cu.
  void enqueueCopyToDevice(Stream stream, ConstBytes pinned, void* destination) override;
  void enqueueCopyToHost(Stream stream, const void* source, Bytes pinned) override;
  void enqueueSumChunks(Stream stream, TypedSpan chunks, TypedSpan result) override;
  void writeTimestamp(Stream stream, int64_t* nanoseconds) override;
  void writeToken(AbortGuard* guard, const uint32_t* isAborted) override;
  void checkToken(AbortGuard* guard, int rankCount) override;

  // Makes this GPU the current device of the calling thread. getContext() and getSideContext() also
  // do this.
  void makeCurrent() const;
  LaunchContext getContext(Stream stream = Stream::Compute) const;
  // Returns a second compute stream, which must be forked from Stream::Compute and joined back into
  // it.
  LaunchContext getSideContext() const;
  void streamWait(cudaStream_t producer, cudaStream_t waiter) const;

 private:
  LaunchContext makeContext(const OwnedStream& stream) const;

  int index_;
  cudaDeviceProp properties_;
  OwnedStream computeStream_;
  OwnedStream commStream_;
  OwnedStream sideStream_;
  OwnedEvent orderingEvent_;
};

}  // namespace lockstep::cuda
