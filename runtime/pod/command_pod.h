#pragma once

#include <future>
#include <set>

#include "pod/launcher_setup.h"
#include "pod/output_directory_sync.h"
#include "pod/output_forwarder.h"
#include "pod/process_monitor.h"
#include "pod/script_process.h"
#include "pod/step_tracker.h"
#include "pod/working_directory.h"
#include "telemetry/shared_counters.h"

namespace lockstep {

// Starts and stops the processes of spec.command, as directed by the coordinator's gang scheduling
// (service/rendezvous/gang.h). An attempt is one start of the command on all pods. A launcher is
// torchrun, accelerate or deepspeed.
class CommandPod {
 public:
  struct PodEnv {
    http::Endpoint coordinator;
    int podIndex;
    std::string address;
    std::string metricsUrl;
    // Each process gets these environment variables in addition to torchrun's.
    Environment environment;
  };

  CommandPod(PodEnv podEnv, Assignment assignment, const SharedCounters& counters,
             const SignalQueue& signals);

  // Returns when the pod should exit. The result is false if a process crashed.
  bool run();

 private:
  void prepare();
  bool superviseAttempts();
  void beginAttempt(const PodCommand& podCommand);
  void startWhenReady();
  Command buildCommand(const PodCommand& podCommand, int index);
  void printOutput(int stream, std::string_view lines);
  void pollOutput(TimePoint deadline);
  void stopAllProcesses();
  void killAfterGracePeriod();
  void inspectProcesses();
  void failJob(const InputError& error);
  bool finishAttempt(bool hasSucceeded);
  void updateReport();
  void applyPodCommand(const PodCommand& podCommand);
  void reportExitedWorkers();

  int workers() const { return static_cast<int>(counters_.all().size()); }

  PodEnv podEnv_;
  const SharedCounters& counters_;
  const SignalQueue& signals_;
  CoordinatorClient client_;
  Assignment assignment_;
  std::optional<OutputDirectorySync> outputSync_;
  std::optional<WorkingDirectory> workingDirectory_;
  OutputForwarder forwarder_;
  ProcessMonitor monitor_;
  TimePoint nextInspection_;

  // A Start command that is deferred until the output directory is downloaded.
  std::optional<PodCommand> pendingStart_;
  std::optional<LauncherSetup> launcherSetup_;
  std::vector<ScriptProcess> processes_;
  StepTracker stepTracker_;
  std::future<void> resultCollection_;
  bool areResultsCollected_ = false;
  PodReport report_;
  std::set<int> exitedWorkers_;
  bool jobUsesElasticLoop_ = false;
  bool isReplacementRequested_ = false;
  bool isStopRequested_ = false;
  TimePoint killDeadline_ = TimePoint::max();
};

}  // namespace lockstep
