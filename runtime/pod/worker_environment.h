#pragma once

#include "base/process.h"
#include "protocol/messages.h"

namespace lockstep {

// Returns the entire environment of a worker. In increasing precedence, it merges the environment
// of this process, `overrides` and spec.env. Throws InputError if spec.env cannot be applied.
Environment buildWorkerEnvironment(const Assignment& assignment, Environment overrides);

// Returns the environment variables that torchrun would set for the worker `localRank`, and
// defaults such as OMP_NUM_THREADS. `start` is the coordinator's Start command.
Environment buildCommandVariables(const Assignment& assignment, const PodCommand& start,
                                  int localRank);

}  // namespace lockstep
