#pragma once

#include <condition_variable>
#include <mutex>

#include "coordinator/publisher.h"
#include "core/coordinator_core.h"
#include "http/message.h"
#include "results/step_log.h"
#include "results/timeline.h"

namespace lockstep {

// Serves the workers and pods of one job. CoordinatorCore makes the decisions; this class adds
// locking, long polling, JSON encoding, clocks and file I/O. Thread-safe.
class Coordinator final : public CoordinatorEffects {
 public:
  // The coordinator notifies `controllerWakeup` when the controller should reconcile.
  Coordinator(const JobRecord& record, const Path& outputDirectory, Platform& platform,
              const Wakeup& controllerWakeup);

  // Handles the request type whose kRoute is `route`. A long poll blocks for up to 500 ms.
  http::Response handleRequest(const std::string& route, const std::string& body);

  // These functions lock the core and forward to it. CoordinatorCore documents them.
  void updateSpec(const JobSpec& spec);
  void reopen();
  void failJob(const std::exception& error);
  Observation observe(const PodStates& pods);
  void prepareActions(const PodActions& actions, bool isTerminating, int workersPerPod);
  void populateStatus(JobStatus& status);
  void setStopped(bool isStopped);
  double samplesPerStep();

 private:
  template <typename Request, typename Handler>
  http::Response decodeAndHandle(const std::string& body, const Handler& handler);
  Assignment handleGetAssignment(const GetAssignmentRequest& request);
  // Returns an encoded JoinResponse.
  std::string handleJoin(const JoinRequest& request);
  HeartbeatResponse handleHeartbeat(const Heartbeat& request);
  StoreResponse handleStoreAccess(const StoreRequest& request);
  Empty handleFatalError(const FatalErrorReport& request);
  Empty handleWorkerExit(const WorkerExited& request);
  PodCommand handlePodReport(const PodReport& request);

  // The core calls these functions with mutex_ held.
  TimePoint getMonotonicTime() const override { return Clock::now(); }
  double getUnixTime() const override { return getUnixSeconds(); }
  void storeGeneration(const Generation& next) override;
  void emitEvent(EventKind kind, const std::string& message) override;
  void appendEvent(const TimelineEvent& event) override { timeline_.append(event); }
  void appendInterval(const TimelineInterval& interval) override { timeline_.append(interval); }
  void appendSteps(std::span<const StepRecord> records) override { stepLog_.append(records); }
  void appendLogMessage(std::string_view message) override;
  void appendPodOutput(std::string_view lines) override;
  int64_t getLoggedStep() const override { return stepLog_.last().step; }
  void wakeController() override { controllerWakeup_.notify(); }
  void wakePendingRequests() override { stateChanged_.notify_all(); }

  const std::string jobName_;
  const Path directory_;
  const std::map<std::string, Path> inputFiles_;
  const OutputLocation workerOutputLocation_;
  Platform& platform_;
  const Wakeup& controllerWakeup_;

  std::mutex mutex_;  // Guards all members below it, except publisher_.
  std::condition_variable stateChanged_;
  StepLog stepLog_;
  Timeline timeline_;
  CoordinatorCore core_;
  // A JoinResponse lists all members, so it is encoded once per generation and not once per member.
  int64_t encodedGeneration_ = -1;
  std::string encodedTrainResponse_;
  Publisher publisher_;
};

}  // namespace lockstep
