#pragma once

#include "base/process.h"
#include "spec/job_spec.h"

namespace lockstep {

// Replaces each $(NAME) in `text` with the value of NAME, as Kubernetes does: an undefined
// reference is kept, and $$(NAME) yields $(NAME). Unlike on Kubernetes, a $$ that is not part of a
// reference is kept, because it is the process ID in a shell script. Throws InputError if the
// result is too long for execve.
std::string expandReferences(std::string_view text, const Environment& variables);

// Sets the variables of `entries` in order, so that a value can refer to `variables` and to the
// earlier entries. It skips the entries with valueFrom.
void applyEnv(const std::vector<EnvVarSpec>& entries, Environment& variables);

}  // namespace lockstep
