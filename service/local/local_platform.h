#pragma once

#include "local/job_database.h"
#include "local/worker_quota.h"

namespace lockstep {

struct PodOptions {
  std::string serviceUrl;
  // An optional program that is run with the pod's command line as its arguments.
  std::string wrapper;
  Path directory;
  Path stateDirectory;  // The state directory of `lockstep serve`; empty for `lockstep run`.
  // If true, pods keep running after the service exits, and append their output to job.log.
  bool outlivesService = false;
};

// Runs each pod of a job as a process on this machine, and adopts the pods that are already
// running.
class LocalPlatform final : public Platform {
 public:
  LocalPlatform(JobDatabase& database, WorkerQuota& quota, const JobRecord& job,
                PodOptions options);
  ~LocalPlatform() override { quota_.removeJob(quotaAllocationId_); }

  OutputLocation getWorkerOutputLocation() const override {
    return {DirectoryAccess::Shared, options_.directory};
  }
  PodStates observePods() override;
  int reservePods(int desiredCount, int workersPerPod) override;
  void apply(const PodActions& actions, const Manifest& manifest) override;
  void waitForChange(const Wakeup& wakeup, TimePoint deadline) override;
  void storeGeneration(const Generation& generation) override;
  void storeState(const ControllerState& state, const JobStatus& status) override;

 private:
  void startPod(int number, const PodLaunchConfig& launchConfig);
  void killOrphansOfPod(int number) const;

  JobDatabase& database_;
  WorkerQuota& quota_;
  int quotaAllocationId_ = 0;
  int workersPerPod_;  // The value for the running pods, which may differ from the spec.
  bool isCommand_;
  std::string uid_;
  PodOptions options_;
  Command command_;
  // A value is nullopt if the pod exited while no service was running.
  std::map<int, std::optional<Process>> pods_;
  std::set<int> exitedPods_;
};

}  // namespace lockstep
