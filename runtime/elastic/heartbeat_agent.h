#pragma once

#include <csignal>
#include <stop_token>
#include <thread>

#include "base/process.h"
#include "base/synchronized.h"
#include "coordinator_client/coordinator_client.h"
#include "elastic/participant.h"
#include "telemetry/telemetry.h"

namespace lockstep {

// The settings that a pod passes to a worker in environment variables.
struct WorkerEnv {
  static WorkerEnv fromEnvironment();

  http::Endpoint coordinator;
  WorkerId worker;
  std::string address;  // The IP address that peers connect to.
  std::string metricsUrl;
};

// Runs a background thread that sends heartbeats, starts draining (a graceful exit from the job) on
// SIGTERM, and aborts the communicator of the current generation (see participant.h) when the
// coordinator requests it.
class HeartbeatAgent {
 public:
  // Call this before starting any thread. A signal then drains every HeartbeatAgent in the process.
  static void blockSignals();
  // Has the same effect as SIGTERM. It is async-signal-safe.
  static void requestDrain();

  HeartbeatAgent(WorkerEnv workerEnv, Telemetry& telemetry);

  const WorkerEnv& workerEnv() const { return workerEnv_; }
  Synchronized<Participant>::Access participant() { return participant_.lock(); }
  void setEpochSize(EpochSize epoch) { shared_.lock()->epoch = epoch; }
  // Call this before entering a generation. The returned token is signaled when the coordinator
  // aborts that generation.
  std::stop_token renewAbortToken();
  // Returns a report with all step records that the coordinator has not acknowledged. If there are
  // too many for one report, the oldest are first sent as heartbeats through `client`. For
  // `savedStep`, see Participant::makeReport().
  WorkerReport buildFullReport(CoordinatorClient& client, int64_t savedStep = 0);

 private:
  struct Shared {
    EpochSize epoch;
    std::stop_source abort;
    Duration heartbeatInterval{};
  };

  void run(const std::stop_token& stop);
  bool sendHeartbeat(CoordinatorClient& client, bool withRecords);
  void populateReport(WorkerReport& report);

  WorkerEnv workerEnv_;
  WorkerProcess process_;
  Telemetry& telemetry_;
  Synchronized<Participant> participant_;
  Synchronized<Shared> shared_;
  std::jthread thread_;
};

// Runs `work`. If it throws InputError or std::bad_alloc, sends a FatalErrorReport and exits the
// process.
void runAndReportFatalError(HeartbeatAgent& heartbeatAgent,
                            const std::function<void(CoordinatorClient&)>& work);

}  // namespace lockstep
