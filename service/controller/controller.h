#pragma once

#include <set>
#include <string>
#include <vector>

#include "base/error.h"
#include "protocol/status.h"

// The controller decides which pods a job should have, and which phase the job is in. Its functions
// are pure, and are used both for local jobs and on Kubernetes.

namespace lockstep {

// Explains why a pod has not started.
struct PendingReason {
  static constexpr const char* kStarting = "Starting";
  std::string reason;
  std::string message;
};

struct PodObservation {
  int number = 0;
  bool hasExited = false;
  std::string crashMessage;  // It is empty if the pod is running or has exited gracefully.
  bool hasJoined = false;    // One of the pod's workers has joined the job's membership.
  bool isDraining = false;   // The pod or one of its workers has received SIGTERM.
  // These fields aggregate Membership::MemberHealth over the pod's workers. The coordinator evicts
  // an unresponsive worker from the membership, for example after a heartbeat timeout.
  bool isUnresponsive = false;
  bool isSafeToKill = false;
  bool isStallTimeoutExceeded = false;
  // These fields are copied from PodState.
  bool isDisrupted = false;
  std::optional<PendingReason> pendingReason;
};

struct Observation {
  double unixTime = 0;
  std::vector<PodObservation> pods;
  // The number of pods that may run. It is set only if the platform lacks capacity for all of them.
  std::optional<int> allowedPodCount;
  // This process is about to exit, possibly because its host is shutting down. No pod starts, and
  // no pod exit counts as a failure.
  bool isShuttingDown = false;
  // A pod is downloading the job's uploaded input files, which it must finish before it can send a
  // heartbeat.
  bool isDownloadingUpload = false;
  int64_t step = 0;
  int64_t stepsPerEpoch = 0;  // It is zero until a worker has loaded its dataset.
  bool isTraining = false;
  bool isResultPublished = false;  // The final model is saved, or spec.command has succeeded.
  bool isStalled = false;  // spec.command has logged steps, but none for stallTimeoutSeconds.
  std::string fatalError;
  ErrorCode fatalErrorCode = ErrorCode::InvalidInput;
  bool hasDiverged = false;
  std::string scriptFailure;  // It is set if an attempt of a command job has just failed.
};

// The version of the worker-to-worker protocol. Increment it when that protocol changes. Pods that
// outlive an upgrade keep training until a new pod is needed; then all of them are replaced.
constexpr int kPeerProtocol = 2;

// The state that the controller keeps between reconciles and persists across restarts.
struct ControllerState {
  int64_t stepsPerEpoch = 0;
  int nextPodNumber = 0;
  PodLaunchConfig podLaunchConfig;  // The worker count and launcher of all running pods.
  int peerProtocol = 0;             // The kPeerProtocol of the release that started the pods.
  std::set<int> stoppingPods;
  int restarts = 0;
  int64_t highestStep = 0;

  // The failure count and message cover the time since highestStep last increased.
  int failureCount = 0;
  std::string firstFailureMessage;
  // Pods with a lower number existed at the last failure, so their crashes are not counted again.
  int firstUncountedPod = 0;

  // Counts consecutive crashes of pods that never joined the job's membership.
  int startupFailureCount = 0;
  double backoffUntil = 0;
  // The Unix time of the first pod start since the job was created or resumed.
  std::optional<double> activeSince;
  std::optional<double> finishedAt;

  // Once the outcome is not Pending, the job stops its pods and then enters this phase.
  Phase outcome = Phase::Pending;
  std::string failureReason;
  std::string failureMessage;

  bool hasOutcome() const { return outcome != Phase::Pending; }
  // Clears the outcome and the backoff, so that a finished job can run again.
  void reopen() {
    *this = {.stepsPerEpoch = stepsPerEpoch,
             .nextPodNumber = nextPodNumber,
             .podLaunchConfig = podLaunchConfig,
             .peerProtocol = peerProtocol,
             .restarts = restarts,
             .highestStep = highestStep,
             .firstFailureMessage = firstFailureMessage};
  }
  bool operator==(const ControllerState&) const = default;
};

// Each list holds pod numbers. The pods in `remove` have exited, and are no longer tracked.
struct PodActions {
  std::vector<int> remove;
  std::vector<int> stop;  // These pods get SIGTERM.
  std::vector<int> kill;
  std::vector<int> start;
  bool canRestartScript = false;
};

inline int getDesiredPodCount(const JobSpec& spec, const ControllerState& state) {
  return spec.suspend || state.hasOutcome() ? 0 : spec.pods();
}

PodActions reconcile(const JobSpec& spec, const Observation& observation, ControllerState& state);

// Sets the phase, the conditions and the pod counts in `status`. Call it after reconcile().
void populatePhase(const JobSpec& spec, const Observation& observation,
                   const ControllerState& state, JobStatus& status);

}  // namespace lockstep
