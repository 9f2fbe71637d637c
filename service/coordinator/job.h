#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "base/synchronized.h"
#include "coordinator/coordinator.h"

namespace lockstep {

// Runs the reconcile loop of one job on its own thread: it observes the pods, reconciles, applies
// the actions and writes the status. The destructor stops the thread, and does not stop the job.
class Job {
 public:
  // The output directory must already be initialized for this job. `directoryLock` must hold its
  // lock if another process could use the directory. Once `shutdown` is requested, the job starts
  // no pod and counts no failure.
  Job(const JobRecord& record, Path directory, FileDescriptor directoryLock,
      std::unique_ptr<Platform> platform, std::stop_token shutdown = {});
  ~Job();

  const std::string& uid() const { return uid_; }
  const std::string& name() const { return name_; }
  const std::string& namespaceName() const { return namespaceName_; }
  const Path& directory() const { return directory_; }
  const std::string& secret() const { return secret_; }
  Coordinator& coordinator() { return coordinator_; }

  Manifest manifest() { return shared_.lock()->manifest; }
  int64_t revision() { return shared_.lock()->revision; }
  JobStatus status() { return shared_.lock()->status; }
  // Returns true if the job is suspended or finished, and its status reflects the latest spec.
  bool isStopped();
  // Returns true once ttlSecondsAfterFinished has elapsed.
  bool isTtlExpired();
  // Returns true while a pod that has received SIGTERM is still running.
  bool hasDrainingPod() { return shared_.lock()->hasDrainingPod; }
  // Call it for each chunk of the job's uploaded input files that a pod downloads.
  void recordUploadProgress() { shared_.lock()->lastUploadProgress = Clock::now(); }
  Duration getTimeInPhase();
  DeletionState deletionState() const { return deletionState_; }
  // Returns a Wakeup that is notified whenever the phase changes.
  const Wakeup& phaseChanges() const { return phaseChanged_; }
  void updateManifest(const Manifest& manifest, int64_t revision = 0);
  // Suspends the job permanently, and ignores later manifest updates.
  void markDeleted(DeletionState deletionState);

 private:
  struct SharedState {
    Manifest manifest;
    JobStatus status;
    int64_t revision = 0;  // Increases with each spec change, like metadata.generation.
    std::optional<double> finishedAt;
    TimePoint phaseSince;
    bool hasDrainingPod = false;
    std::optional<TimePoint> lastUploadProgress;
  };

  void applySpec(SharedState& shared, const Manifest& manifest, int64_t revision);
  void run(const std::stop_token& stop);
  void reconcileOnce();
  bool shouldRestart(const JobSpec& spec) const;
  void applyActions(PodActions actions, const Manifest& manifest);
  bool isPhaseInStatusFile() const;
  void writeStatus();
  void writeReportAndLog();
  void writeResults(bool statusChanged);

  const std::string uid_;
  const std::string name_;
  const std::string namespaceName_;
  const std::string secret_;
  const Path directory_;
  const FileDescriptor directoryLock_;
  const std::unique_ptr<Platform> platform_;
  const std::stop_token shutdown_;
  const Wakeup wakeup_;
  const Wakeup phaseChanged_;
  Coordinator coordinator_;
  Synchronized<SharedState> shared_;
  std::atomic<DeletionState> deletionState_;

  // Only the reconcile thread uses these members.
  ControllerState state_;
  JobStatus status_;
  bool changedSinceFailure_ = false;
  bool isStateDirty_ = false;
  bool isFirstReconcile_ = true;
  TimePoint nextStatusWrite_;
  TimePoint nextReportWrite_;
  std::jthread thread_;
};

}  // namespace lockstep
