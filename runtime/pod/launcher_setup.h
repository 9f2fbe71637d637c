#pragma once

#include "base/process.h"
#include "protocol/messages.h"
#include "spec/launcher_validation.h"

namespace lockstep {

// Configures the launchers in a command (torchrun, accelerate and deepspeed) for one attempt, that
// is, one start of the command on all pods. This object must outlive the attempt's processes,
// because it owns DeepSpeed's hostfile.
class LauncherSetup {
 public:
  LauncherSetup(const JobSpec& spec, PodCommand start);

  // Adds the options and environment variables that make each launcher in `command` form the job's
  // process group. Throws InputError if an option contradicts the job.
  void configure(Command& command);

  // Checks the arguments of a running process, which may be a launcher that configure() missed
  // because a script started it. Throws InputError if it would not form the job's process group.
  void checkRunningProcess(const std::vector<std::string>& arguments) const;

  // Returns whether the pod starts the command once, and not once for each worker.
  bool isPerPod() const { return isPerPod_; }

 private:
  using Options = std::vector<std::string>;

  int getWorldSize() const { return start_.pods * topology_.workersPerPod; }
  Options configureTorchrun(const LauncherCall& call, Environment& environment) const;
  Options configureAccelerate(const LauncherCall& call, Command& command) const;
  Options configureDeepSpeed(const LauncherCall& call, const Environment& environment);

  PodCommand start_;
  JobTopology topology_;
  bool isEnabled_;  // With `launch: perWorker`, launchers are left alone.
  bool isPerPod_;
  FileDescriptor hostfile_;  // DeepSpeed's list of hosts, in memory.
};

}  // namespace lockstep
