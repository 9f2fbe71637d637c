#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>

namespace lockstep::cuda {

// Throws ResourceExhausted if the GPU is out of memory, and std::runtime_error for other failures.
void check(cudaError_t result, const char* call);

template <auto kDestroy>
struct Deleter {
  void operator()(auto* handle) const { kDestroy(handle); }
};

// Owns a handle of a C library.
template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Deleter<kDestroy>>;

using OwnedStream = Owned<cudaStream_t, cudaStreamDestroy>;
using OwnedEvent = Owned<cudaEvent_t, cudaEventDestroy>;

// The stream that a kernel is launched on, and the number of SMs of its GPU.
struct LaunchContext {
  cudaStream_t stream;
  size_t smCount;
};

}  // namespace lockstep::cuda
