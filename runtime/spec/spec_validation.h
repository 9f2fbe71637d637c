#pragma once

#include "spec/job_spec.h"

// The constraints and derived values of a spec that the schema cannot express.
namespace lockstep {

// Throws an InputError that names a field.
void checkCrossFieldConstraints(const JobSpec& spec);

size_t computeDefaultMicroBatchSize(const JobSpec& spec);

// Returns the minimum number of the job's workers that share one machine's memory and GPUs.
int getWorkersPerHost(const JobSpec& spec);

// For `lockstep validate`, these describe how the training result depends on the worker count, and
// how much progress is lost when a worker fails.
std::string describeWorkerCountInvariance(const JobSpec& spec);
std::string describeWorkerFailureCost(const JobSpec& spec);

}  // namespace lockstep
