#pragma once

#include <map>

#include "base/process.h"
#include "controller/controller.h"
#include "spec/manifest.h"

namespace lockstep {

// A deleted job keeps its results. A purged job's results are removed once its pods have stopped.
// The job database stores the numeric values, so they must not change.
enum class DeletionState : uint8_t { Active = 0, Deleted = 1, Purged = 2 };

// Holds everything that is persisted about a job, apart from its output directory.
struct JobRecord {
  std::string uid;
  Manifest manifest;
  int64_t revision = 0;  // The manifest's metadata.generation, on platforms that have one.
  std::string secret;
  Generation generation;  // The latest membership; unrelated to metadata.generation.
  bool isSpecNewerThanGeneration = false;
  ControllerState state;
  JobStatus status;
  DeletionState deletionState = DeletionState::Active;

  // Returns the worker count and launcher of the existing pods, which can differ from the spec's.
  PodLaunchConfig getPodLaunchConfig() const {
    return state.podLaunchConfig.workers > 0 ? state.podLaunchConfig
                                             : manifest.spec().getPodLaunchConfig();
  }
};

struct PodState {
  std::optional<ExitStatus> exit;
  // Explains the exit if the platform knows more than the exit status, as with OOMKilled.
  std::string cause;
  std::string terminationMessage;  // The pod's last output, if the job log does not have it.
  // The pod was evicted, preempted or deleted externally, so its exit is not a failure.
  bool isDisrupted = false;
  std::optional<PendingReason> pendingReason;
  bool hasRoutingDelay = false;  // After an operator restart, the pod may reconnect late.
};

using PodStates = std::map<int, PodState>;

// Thrown when the platform's job store is temporarily unreachable.
struct StoreUnavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Persists one job and runs its pods, as local processes or on Kubernetes. Only storeGeneration and
// emitEvent are thread-safe; the job's reconcile thread calls the other functions.
class Platform {
 public:
  virtual ~Platform() = default;

  virtual OutputLocation getWorkerOutputLocation() const = 0;
  // Returns the state of each pod that has not been removed by PodActions::remove.
  virtual PodStates observePods() = 0;
  // Returns how many of `desiredCount` pods the platform has capacity for.
  virtual int reservePods(int desiredCount, int /*workersPerPod*/) { return desiredCount; }
  virtual void apply(const PodActions& actions, const Manifest& manifest) = 0;
  // Blocks until a pod changes, `wakeup` is notified, or `deadline` passes.
  virtual void waitForChange(const Wakeup& wakeup, TimePoint deadline) = 0;

  // Persists `generation`, the job's new membership, before it returns. Fails if another
  // coordinator has stored a generation since this one started.
  virtual void storeGeneration(const Generation& generation) = 0;
  // Persists the controller's state, at the latest before the next pod starts.
  virtual void storeState(const ControllerState& state, const JobStatus& status) = 0;

  // These functions show the status and events to the platform's own clients, such as kubectl.
  // publishStatus is called after each reconcile.
  virtual void publishStatus(const JobStatus& /*status*/) {}
  virtual void emitEvent(bool /*isFailure*/, const std::string& /*message*/) {}
};

}  // namespace lockstep
