// CPU implementations of the CUDA runtime functions that Lockstep calls. Outside graph capture,
// work runs synchronously; stream ordering is tested with tests/fake_gpu instead.

#include <cstdlib>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "device/cuda/cuda_device.h"
#include "emulated/stream.h"

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

// CUDA's headers leave the types behind cudaGraph_t and cudaGraphExec_t undefined.
struct CUgraph_st {
  std::vector<std::function<void()>> work;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

constexpr size_t kGpuBytes = size_t{4} << 30;
CUgraph_st* capture = nullptr;

template <typename T>
cudaError_t setResult(T* destination, T value) {
  *destination = value;
  return cudaSuccess;
}

cudaError_t enqueueWork(const std::function<void()>& work) {
  lockstep::emulated::enqueue(work);
  return cudaSuccess;
}

}  // namespace

void lockstep::emulated::enqueue(const std::function<void()>& work) {
  if (capture == nullptr) return work();
  capture->work.push_back(work);
}

std::unique_ptr<lockstep::Transport> lockstep::cuda::CudaDevice::makeTransport() {
  throw InputError("the emulated GPU has no NCCL");
}

// clang-format off
const char* cudaGetErrorString(cudaError_t) { return "an error"; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return setResult(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return setResult(count, 1); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  return setResult(properties, cudaDeviceProp{.major = 9, .multiProcessorCount = 2});
}
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int*, int*) { return cudaSuccess; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t*, unsigned, int) { return cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t*, unsigned) { return cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return setResult(free, *total = kGpuBytes); }
cudaError_t cudaMalloc(void** destination, size_t bytes) {
  if (bytes > kGpuBytes) return cudaErrorMemoryAllocation;
  return setResult(destination, std::aligned_alloc(256, lockstep::roundUp<size_t>(bytes, 256)));
}
cudaError_t cudaMallocHost(void** destination, size_t bytes) { return cudaMalloc(destination, bytes); }
cudaError_t cudaFree(void* memory) { std::free(memory); return cudaSuccess; }
cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }
cudaError_t cudaMemcpyAsync(void* destination, const void* source, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  return enqueueWork([=] { std::memcpy(destination, source, bytes); });
}
cudaError_t cudaMemsetAsync(void* destination, int value, size_t bytes, cudaStream_t) {
  return enqueueWork([=] { std::memset(destination, value, bytes); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) { return setResult(&capture, new CUgraph_st); }
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) { return setResult(graph, std::exchange(capture, nullptr)); }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* destination, cudaGraph_t graph, unsigned long long) {
  return setResult(destination, new CUgraphExec_st{*graph});
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  for (const auto& work : graph->work) work();
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { delete graph; return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { delete graph; return cudaSuccess; }
// clang-format on

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
