#pragma once

#include "spec/job_spec.h"
#include "spec/launcher_call.h"

namespace lockstep {

// Describes the process group that a launcher must form.
struct JobTopology {
  int minPodCount = 1;
  int maxPodCount = 1;
  int workersPerPod = 1;
  bool usesGpus = false;
  // podRank and spansHosts are known only when a pod starts the command.
  std::optional<int> podRank;
  bool spansHosts = false;
};

// Throws an InputError that names the option of `call` that contradicts `topology`.
void checkLauncherCall(const LauncherCall& call, const JobTopology& topology);

// Checks the launchers in spec.command, for every pod count that `spec` allows. It is not part of
// constructing a Manifest, so that a stored job that fails this check can still be opened.
void checkLaunchers(const JobSpec& spec);

}  // namespace lockstep
