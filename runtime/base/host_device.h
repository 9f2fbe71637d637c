#pragma once

// LOCKSTEP_HOST_DEVICE marks a function that runs on both the host and a GPU; a constexpr function
// does not need it. LOCKSTEP_DEVICE marks a function that runs only on the GPU under nvcc, and on
// the CPU otherwise.
#ifdef __CUDACC__
#define LOCKSTEP_HOST_DEVICE __host__ __device__
#define LOCKSTEP_DEVICE __device__
#else
#define LOCKSTEP_HOST_DEVICE
#define LOCKSTEP_DEVICE
#endif
