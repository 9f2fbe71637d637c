#pragma once

#include "base/error.h"
#include "elastic/coordinator_store.h"
#include "strategies/state_files.h"
#include "strategies/step_driver.h"

namespace lockstep {

// Runs the stages of the membership protocol (join, connect, step, ...) that the Participant state
// machine selects, from the first join request until the worker must exit.
class Worker {
 public:
  struct Dependencies {
    TrainingTask& task;
    StateManager& stateManager;
    Device& device;
    HeartbeatAgent& heartbeatAgent;
    Telemetry& telemetry;
    const OutputDirectory& outputDirectory;
    Mpi* mpi = nullptr;  // Set if mpirun started this process.
    // If set, it is called once the worker has been inside one step for sync.stallTimeoutSeconds.
    StallWatchdog::Handler onStall;
  };

  explicit Worker(const Dependencies& dependencies);

  // Recovers from any loss of peers. Throws an InputError if the job cannot continue.
  void run();
  // Stops timing the current step, so that Dependencies::onStall is not called for it.
  void disarmWatchdog();

  // Lets the task attribute time within one of its methods to another phase.
  PhaseTimer& timer() { return timer_; }

 private:
  // The objects that live for one generation (a fixed set of workers).
  struct Group {
    Group(Worker& worker, const CommunicatorOptions& options);

    CoordinatorStore store;
    Communicator comm;
    StepContext context;
    StepDriver driver;
  };

  void runStage(Stage stage);
  void handleBackendFailure(const BackendFailed& failure);
  void join();
  void save();
  void connect();
  void restore();
  void syncState();
  void confirm();
  void step();
  void runStep();
  void recordOutcome(const StepDriver::Outcome& outcome);
  // Returns whether a checkpoint needs data from all ranks.
  bool isCheckpointCollective() const {
    return !stateManager_.isReplicated() || hasRankState(spec_.sync);
  }
  // Starts to write a checkpoint. Only rank 0 gets the snapshot.
  Snapshot checkpoint();
  void writeLocalCheckpoint();
  void finalize();
  std::optional<ValidationMetrics> validate();

  TrainingTask& task_;
  StateManager& stateManager_;
  Device& device_;
  HeartbeatAgent& heartbeatAgent_;
  Telemetry& telemetry_;
  const OutputDirectory& outputDirectory_;
  Mpi* mpi_;
  CoordinatorClient client_;
  StateFiles files_;
  PhaseTimer timer_;
  Residuals residuals_;
  RankStateManager rankStates_;
  std::unique_ptr<StallWatchdog> watchdog_;  // Null without Dependencies::onStall.

  // These describe the newest generation that this worker has entered.
  JobSpec spec_;
  Generation generation_;
  int rank_ = 0;
  std::stop_token abortToken_;
  std::unique_ptr<Group> group_;

  std::optional<TimePoint> peerLostTime_;
  int backendFailureCount_ = 0;  // Reset by each completed step.
};

}  // namespace lockstep
