#pragma once

#include "base/process.h"

namespace lockstep {

// Returns the environment variables of this process that a local pod inherits. Under `lockstep run`
// the job is the user's own, and gets all of them except the API token. `lockstep serve`
// (`isService`) runs the jobs of other users, which get only an allowlist (PATH, CUDA_* and the
// like) and the variables that LOCKSTEP_INHERIT_ENV lists.
Environment selectInheritedEnvironment(bool isService);

}  // namespace lockstep
