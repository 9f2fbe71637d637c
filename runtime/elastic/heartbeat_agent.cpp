#include "elastic/heartbeat_agent.h"

#include <unistd.h>

#include <cstdlib>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "elastic/drain_service.h"

namespace lockstep {
namespace {

constexpr Duration kMinHeartbeatInterval = 100ms;

std::atomic<bool> isDrainRequested = false;

// SIGUSR1 is included because mpirun forwards it to its ranks.
const SignalQueue& getDrainSignals() {
  static const SignalQueue signals{SIGTERM, SIGINT, SIGUSR1};
  return signals;
}

}  // namespace

void runAndReportFatalError(HeartbeatAgent& heartbeatAgent,
                            const std::function<void(CoordinatorClient&)>& work) {
  CoordinatorClient client(heartbeatAgent.workerEnv().coordinator);
  const auto reportAndExit = [&](const std::string& cause, ErrorCode code,
                                 bool hasDiverged = false) {
    client.call(FatalErrorReport{cause, hasDiverged, heartbeatAgent.buildFullReport(client), code});
    std::_Exit(kFatalErrorExitStatus);
  };
  try {
    work(client);
  } catch (const Diverged& error) {
    reportAndExit(error.what(), error.code(), /*hasDiverged=*/true);
  } catch (const InputError& error) {
    // A truncated input file is invalid input. DataLoss is for the files that Lockstep has stored.
    reportAndExit(error.what(),
                  error.code() == ErrorCode::DataLoss ? ErrorCode::InvalidInput : error.code());
  } catch (const std::bad_alloc&) {
    reportAndExit("a worker ran out of memory", ErrorCode::ResourceExhausted);
  }
}

void HeartbeatAgent::requestDrain() {
  isDrainRequested = true;
}

void HeartbeatAgent::blockSignals() {
  getDrainSignals();
}

WorkerEnv WorkerEnv::fromEnvironment() {
  return {.coordinator = getCoordinatorEndpoint(),
          .worker = {std::stoi(requireEnv(kPodEnvVar)), std::stoi(requireEnv(kWorkerEnvVar))},
          .address = requireEnv(kAddressEnvVar),
          .metricsUrl = requireEnv(kMetricsUrlEnvVar)};
}

HeartbeatAgent::HeartbeatAgent(WorkerEnv workerEnv, Telemetry& telemetry)
    : workerEnv_(std::move(workerEnv)),
      process_{getHostName(), getpid(), workerEnv_.metricsUrl},
      telemetry_(telemetry),
      participant_(Participant(workerEnv_.worker, getHostIdentity())),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

std::stop_token HeartbeatAgent::renewAbortToken() {
  const auto shared = shared_.lock();
  shared->abort = {};
  return shared->abort.get_token();
}

WorkerReport HeartbeatAgent::buildFullReport(CoordinatorClient& client, int64_t savedStep) {
  while (participant()->hasBacklog()) sendHeartbeat(client, /*withRecords=*/true);
  WorkerReport report = participant()->makeReport(savedStep);
  populateReport(report);
  return report;
}

void HeartbeatAgent::populateReport(WorkerReport& report) {
  const CommunicationTotals communication = telemetry_.getCommunicationTotals();
  report.process = process_;
  report.epoch = shared_.lock()->epoch;
  report.counters = {communication.operations,        communication.bytes,
                     communication.seconds,           telemetry_.getPhaseSeconds(),
                     telemetry_.samples.get(),        telemetry_.bytesBeforeCodec.get(),
                     telemetry_.bytesAfterCodec.get()};
}

bool HeartbeatAgent::sendHeartbeat(CoordinatorClient& client, bool withRecords) {
  Heartbeat heartbeat = participant()->makeHeartbeat(withRecords);
  populateReport(heartbeat.report);
  const std::optional<HeartbeatResponse> response = client.tryCall(heartbeat, 1s);
  if (!response) return false;
  shared_.lock()->heartbeatInterval = fromSeconds(response->minIntervalSeconds);
  // Abort while holding the participant's lock, so that the worker cannot enter a later generation
  // first and have that one aborted by mistake.
  const auto lockedParticipant = participant();
  if (lockedParticipant->applyHeartbeatResponse(heartbeat.generation, *response))
    shared_.lock()->abort.request_stop();
  return true;
}

void HeartbeatAgent::run(const std::stop_token& stop) try {
  CoordinatorClient client(workerEnv_.coordinator);
  DrainServiceLauncher drainService;
  for (bool hasResponded = true; !stop.stop_requested();) {
    // Only rank 0 sends step records (metrics.jsonl lines), and only if the coordinator responds.
    const bool withRecords = hasResponded && participant()->rank() == 0;
    hasResponded = sendHeartbeat(client, withRecords);
    if (isDrainRequested && !hasResponded) drainService.ensureRunning();
    pollfd signalFd = getDrainSignals().getPollFd();
    const Duration interval = shared_.lock()->heartbeatInterval;
    pollUntil({&signalFd, 1}, Clock::now() + std::max(interval, kMinHeartbeatInterval));
    if (getDrainSignals().tryPop()) isDrainRequested = true;
    if (isDrainRequested) {
      const auto lockedParticipant = participant();
      // The worker has not joined the job and has no state to save, so it can exit immediately.
      if (!lockedParticipant->hasSentJoinRequest()) std::_Exit(EXIT_SUCCESS);
      lockedParticipant->startDraining();
    }
  }
} catch (const std::exception& error) {
  logLine("lockstep-worker: {}", error.what());
  std::_Exit(EXIT_FAILURE);
}

}  // namespace lockstep
