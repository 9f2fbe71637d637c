#pragma once

#include "controller/platform.h"
#include "controller/progress.h"
#include "core/command_supervisor.h"
#include "core/effects.h"
#include "rendezvous/membership.h"
#include "rendezvous/rendezvous_store.h"

namespace lockstep {

// The decisions of one job's coordinator, as a deterministic state machine. It never blocks, is not
// thread-safe, and reaches clocks and storage only through CoordinatorEffects, so tests/simulation
// runs the same code as production. A generation is one numbered, fixed set of workers, and to
// publish a file is to move it from the staging directory to its final name.
class CoordinatorCore {
 public:
  // What a new coordinator reads from the platform and from the output directory.
  struct InitialState {
    JobSpec spec;
    int workersPerPod = 1;
    Generation generation;
    bool isSpecNewerThanGeneration = false;
    Phase outcome = Phase::Pending;
    StepRecord lastLoggedStep;
    StateVersion latestCheckpoint;
    bool hadCheckpoint = false;  // It matters only if latestCheckpoint does not exist.
    PodStates pods;
  };

  // Tells a pod that mounts the output PVC whether to mirror (copy) the coordinator's status,
  // report and logs to that PVC.
  enum class MirrorAction : uint8_t { Wait, Copy, CopyFinal, Finish };

  CoordinatorCore(const InitialState& initial, CoordinatorEffects& effects);

  // These functions handle requests from workers and pods.
  HeartbeatResponse handleHeartbeat(const Heartbeat& heartbeat);
  void handleJoin(const JoinRequest& join);
  void handleStoreAccess(const StoreRequest& access);
  void handleFatalError(const FatalErrorReport& error);
  void handleWorkerExit(const WorkerExited& exit);
  // Returns false, and ignores the report, if the pod is not registered.
  bool handlePodReport(const PodReport& report);
  MirrorAction handleMirror(int pod);

  // These functions compute the responses of long-polling requests. The caller polls them again
  // after CoordinatorEffects::wakePendingRequests.
  JoinAction getJoinAction(WorkerId worker) const { return membership_.getJoinAction(worker); }
  JoinResponse makeTrainResponse() const;
  // Returns nullopt while the generation's rendezvous is open and `access.key` has no value.
  std::optional<StoreResponse> findStoreResponse(const StoreRequest& access) const;
  PodCommand getPodCommand(int pod) const { return supervisor_.gang().getCommand(pod); }

  // Both accept functions record the request's report, and return whether the caller should publish
  // the staged file. The caller then reports the result with the matching on* function.
  bool acceptCheckpoint(const CheckpointWritten& written);
  bool acceptModel(const ModelWritten& written);
  void onCheckpointPublished(StateVersion latest);
  void onCheckpointQuarantined(const CheckpointCorrupt& corrupt, StateVersion latest);
  void onModelPublished(const ModelWritten& written);

  // These functions serve the controller.
  void updateSpec(const JobSpec& spec);
  // Clears the outcome, so that a finished job can run again. The user may have restored or
  // deleted checkpoints since it finished.
  void reopen(StateVersion latestCheckpoint);
  // Fails the job with `message`, and stops all writes to its output directory.
  void failJob(ErrorCode code, const std::string& message);
  Observation observe(const PodStates& pods);
  // Registers the pods that `actions` starts and removes. Call it before applying the actions.
  void prepareActions(const PodActions& actions, bool isTerminating, int workersPerPod);
  void populateStatus(JobStatus& status) const;
  // Call it after the status has been written to the output directory.
  void setStopped(bool isStopped) { isStopped_ = isStopped; }

  const JobSpec& spec() const { return spec_; }
  const Generation& generation() const { return membership_.generation(); }
  bool hasSucceeded() const { return outcome_.hasSucceeded; }
  bool hasOutputFailed() const { return outcome_.hasOutputFailed; }
  double samplesPerStep() const { return progress_.samplesPerStep(); }
  std::set<int> getPodNumbers() const;

 private:
  struct PodTracking {
    bool hasJoined = false;
    bool hasExited = false;
    bool isDraining = false;  // The pod runs spec.command, and has reported SIGTERM.
    bool isPending = false;   // The platform has not started the pod yet.
    int exitedWorkerCount = 0;
    std::string crashMessage;
  };

  struct Outcome {
    bool hasSucceeded = false;
    bool hasOutputFailed = false;  // Set by failJob(). It stops all writes to the output directory.
    bool hasDiverged = false;
    std::string fatalError;
    ErrorCode fatalErrorCode = ErrorCode::InvalidInput;
    std::optional<ModelWritten> model;
  };

  bool isFinished() const { return outcome_.hasSucceeded || outcome_.hasOutputFailed; }
  bool canStartWork() const { return !isTerminating_ && outcome_.fatalError.empty(); }
  // Does nothing if the job already has a fatal error, because the first one is the root cause.
  void setFatalError(ErrorCode code, const std::string& message);
  void ingestReport(const WorkerReport& report);
  void recordEvent(EventKind kind, const std::string& message);
  void recordTimeBreakdown(bool force);
  void advanceMembership();
  void onGenerationFormed();
  void advanceCommand();
  PodObservation observePod(int number, const PodState& state);
  void recordPodExit(int number, const PodState& state);

  CoordinatorEffects& effects_;
  JobSpec spec_;
  // The spec when the generation formed. All members get this copy, even if spec_ has since
  // changed.
  JobSpec generationSpec_;
  int workersPerPod_;
  std::map<int, PodTracking> pods_;

  Membership membership_;
  RendezvousStore store_;
  CommandSupervisor supervisor_;
  ProgressTracker progress_;

  Outcome outcome_;
  bool isTerminating_;
  bool isStopped_ = false;
  std::optional<int> finalMirrorPod_;  // This pod copies the final status to the PVC.
  // The generation number, isIntact() and isFinished() when pending requests were last woken.
  std::tuple<int64_t, bool, bool> lastNotifiedState_;
  double startTime_;
  TimelineInterval lastTotals_;  // The workers' cumulative times at the end of the last interval.
};

}  // namespace lockstep
