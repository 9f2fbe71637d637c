#pragma once

#include "cli/commands.h"

namespace lockstep {

struct BenchStepArguments {
  ManifestArguments manifest;
  bool measure = false;
  bool json = false;
};

// Prints the cost of each GPU call of a training step. Returns the exit status.
int benchStep(const BenchStepArguments& arguments);

}  // namespace lockstep
