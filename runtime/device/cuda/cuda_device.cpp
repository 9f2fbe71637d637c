#include "device/cuda/cuda_device.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "device/gpus.h"

namespace lockstep::cuda {
namespace {

constexpr int kMinComputeCapability = 8;

cudaDeviceProp selectGpu(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  if (properties.major < kMinComputeCapability) {
    throw InputError("spec.device: the {} has compute capability {}.{}, and Lockstep needs {}.0",
                     properties.name, properties.major, properties.minor, kMinComputeCapability);
  }
  check(cudaSetDevice(index), "cudaSetDevice");
  return properties;
}

OwnedStream createStream(bool isHighPriority = false) {
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                     isHighPriority ? highest : lowest),
        "cudaStreamCreateWithPriority");
  return OwnedStream(stream);
}

OwnedEvent createEvent() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
  return OwnedEvent(event);
}

// The deleter waits for the GPU, because enqueued work may still use the memory.
template <auto kFree>
Device::Memory wrapAllocation(void* memory) {
  return {static_cast<std::byte*>(memory), [](std::byte* address) {
            cudaDeviceSynchronize();
            kFree(address);
          }};
}

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(const CudaDevice& device) : device_(device), event_(createEvent()) {}

  void record(Stream stream) override {
    check(cudaEventRecord(event_.get(), device_.getContext(stream).stream), "cudaEventRecord");
  }

  bool query() override {
    device_.makeCurrent();
    const cudaError_t result = cudaEventQuery(event_.get());
    if (result != cudaErrorNotReady) check(result, "kernel execution");
    return result == cudaSuccess;
  }

 private:
  const CudaDevice& device_;
  OwnedEvent event_;
};

class CudaGraph final : public Graph {
 public:
  CudaGraph(const CudaDevice& device, cudaGraph_t graph) : device_(device) {
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph, cudaGraphInstantiateFlagUseNodePriority),
          "cudaGraphInstantiate");
    executable_.reset(executable);
  }

  void launch() override {
    check(cudaGraphLaunch(executable_.get(), device_.getContext().stream), "cudaGraphLaunch");
  }

 private:
  const CudaDevice& device_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

}  // namespace

void check(cudaError_t result, const char* call) {
  if (result == cudaSuccess) return;
  if (result == cudaErrorMemoryAllocation) {
    throw ResourceExhausted("the GPU is out of memory in {}; is another program using it?", call);
  }
  throw std::runtime_error(fmt::format("CUDA: {} failed: {}", call, cudaGetErrorString(result)));
}

CudaDevice::CudaDevice(int index, std::unique_ptr<Device> host)
    : Accelerator(std::move(host)),
      index_(index),
      properties_(selectGpu(index)),
      computeStream_(createStream()),
      commStream_(createStream(/*isHighPriority=*/true)),
      sideStream_(createStream()),
      orderingEvent_(createEvent()) {}

void CudaDevice::makeCurrent() const {
  check(cudaSetDevice(index_), "cudaSetDevice");
}

LaunchContext CudaDevice::makeContext(const OwnedStream& stream) const {
  makeCurrent();
  return {stream.get(), static_cast<size_t>(properties_.multiProcessorCount)};
}

LaunchContext CudaDevice::getContext(Stream stream) const {
  return makeContext(stream == Stream::Compute ? computeStream_ : commStream_);
}

LaunchContext CudaDevice::getSideContext() const {
  return makeContext(sideStream_);
}

size_t CudaDevice::getFreeBytes() {
  makeCurrent();
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return free;
}

Device::Memory CudaDevice::allocate(size_t bytes) {
  makeCurrent();
  void* address = nullptr;
  const cudaError_t result = cudaMalloc(&address, std::max<size_t>(bytes, 1));
  if (result == cudaErrorMemoryAllocation) {
    throw ResourceExhausted("the GPU is out of memory: cannot allocate {}, with {} free",
                            formatBytes(static_cast<double>(bytes)),
                            formatBytes(static_cast<double>(getFreeBytes())));
  }
  check(result, "cudaMalloc");
  Memory memory = wrapAllocation<cudaFree>(address);
  fillZero(address, bytes);
  return memory;
}

Device::Memory CudaDevice::allocatePinned(size_t bytes) {
  makeCurrent();
  void* address = nullptr;
  // With unified addressing, kernels use the same pointer as the host.
  const cudaError_t result = cudaMallocHost(&address, std::max<size_t>(bytes, 1));
  if (result == cudaErrorMemoryAllocation) {
    throw ResourceExhausted("out of memory: cannot allocate {} of pinned memory",
                            formatBytes(static_cast<double>(bytes)));
  }
  check(result, "cudaMallocHost");
  std::memset(address, 0, bytes);
  return wrapAllocation<cudaFreeHost>(address);
}

void CudaDevice::enqueueCopy(Stream stream, ConstBytes source, void* destination) {
  check(cudaMemcpyAsync(destination, source.data(), source.size(), cudaMemcpyDefault,
                        getContext(stream).stream),
        "cudaMemcpyAsync");
}

void CudaDevice::copyToDevice(ConstBytes host, void* destination) {
  enqueueCopy(Stream::Compute, host, destination);
  check(cudaStreamSynchronize(computeStream_.get()), "kernel execution");
}

void CudaDevice::copyToHost(const void* source, Bytes host) {
  enqueueCopy(Stream::Compute, {static_cast<const std::byte*>(source), host.size()}, host.data());
  check(cudaStreamSynchronize(computeStream_.get()), "kernel execution");
}

void CudaDevice::fillZero(void* destination, size_t bytes) {
  check(cudaMemsetAsync(destination, 0, bytes, getContext().stream), "cudaMemsetAsync");
}

// cudaStreamWaitEvent uses the state that the event has during the call, so one event is enough.
void CudaDevice::streamWait(cudaStream_t producer, cudaStream_t waiter) const {
  check(cudaEventRecord(orderingEvent_.get(), producer), "cudaEventRecord");
  check(cudaStreamWaitEvent(waiter, orderingEvent_.get()), "cudaStreamWaitEvent");
}

void CudaDevice::streamWait(Stream producer, Stream waiter) {
  streamWait(getContext(producer).stream, getContext(waiter).stream);
}

std::unique_ptr<Event> CudaDevice::makeEvent() {
  makeCurrent();
  return std::make_unique<CudaEvent>(*this);
}

std::unique_ptr<Graph> CudaDevice::captureGraph(const std::function<void()>& enqueue) {
  // The relaxed mode lets NCCL's threads enqueue work and free an earlier communicator during the
  // capture.
  check(cudaStreamBeginCapture(getContext().stream, cudaStreamCaptureModeRelaxed),
        "cudaStreamBeginCapture");
  std::exception_ptr failure;
  try {
    enqueue();
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t graph = nullptr;
  const cudaError_t ended = cudaStreamEndCapture(computeStream_.get(), &graph);
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(graph);
  if (failure) std::rethrow_exception(failure);
  check(ended, "cudaStreamEndCapture");
  return std::make_unique<CudaGraph>(*this, graph);
}

}  // namespace lockstep::cuda

int lockstepCountGpus() {
  using lockstep::InputError;
  int driver = 0;
  lockstep::cuda::check(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
  if (driver == 0) throw InputError("spec.device: cuda needs an NVIDIA driver, and there is none");
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaErrorInsufficientDriver) {
    throw InputError("spec.device: the NVIDIA driver is for CUDA {}, and this build needs CUDA {}",
                     driver / 1000, CUDART_VERSION / 1000);
  }
  if (result != cudaSuccess) {
    throw InputError("spec.device: found no GPU: {}", cudaGetErrorString(result));
  }
  return count;
}
