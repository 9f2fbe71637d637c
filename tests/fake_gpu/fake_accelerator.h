#pragma once

#include "fake_gpu/deferred_streams.h"

namespace lockstep {

// Returns a fake GPU that runs the CPU's kernels and detects misuse: a missing stream wait gives a
// wrong result, and a pointer to the wrong kind of memory aborts the process.
std::unique_ptr<Accelerator> makeFakeAccelerator(std::unique_ptr<Device> host, size_t memoryBytes);

// Returns a fake NCCL with worst-case failure behavior: once a peer is lost, an operation either
// never completes or completes with garbage, and reports no error.
std::unique_ptr<Transport> makeFakeTransport(DeferredStreams& streams, Device& host);

}  // namespace lockstep
