// The GPU's kernels, compiled as plain C++. CMake provides empty files for the CUDA headers that
// device_runtime.h replaces.

#include "emulated/device_runtime.h"
// This comment keeps clang-format from sorting device_runtime.h below the .cu files.
#include "device/cuda/copies.cu"
#include "ops/cuda/indexing.cu"
#include "ops/cuda/kernel_launch.cu"
#include "ops/cuda/optimizer.cu"
#include "ops/cuda/small_gemm.cu"
