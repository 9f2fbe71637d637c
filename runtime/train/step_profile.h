#pragma once

#include "ops/profiling_ops.h"
#include "spec/job_spec.h"

namespace lockstep {

// The totals of all GPU calls (kernel launches and library calls) in a step that have the same name
// and shape.
struct ProfileRow {
  CallCost cost;  // The byte and FLOP counts are totals.
  size_t callCount = 0;
  double minSeconds = 0;       // The time at the peak rates of an H100.
  double measuredSeconds = 0;  // Zero unless the step ran on a GPU.
};

// Records the GPU calls of one step of the rank with the largest local batch, without collectives.
// If `gpu` is not null, the step also runs there, and each call is timed. The rows are in the order
// of their first call. Throws InputError.
std::vector<ProfileRow> profileStep(JobSpec spec, Accelerator* gpu);

}  // namespace lockstep
