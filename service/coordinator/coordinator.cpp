#include "coordinator/coordinator.h"

#include <functional>

#include "base/error.h"
#include "base/log.h"
#include "results/job_log.h"
#include "results/publishing.h"

namespace lockstep {
namespace {

// This timeout must be shorter than the timeouts of the workers' requests.
constexpr Duration kLongPollTimeout = 500ms;
constexpr Duration kIdlePodPollTimeout = 100ms;
// On Kubernetes the pods run user code, so this size is limited to keep one job from exhausting the
// operator's memory.
constexpr size_t kMaxHostIdentityBytes = 256;

ErrorCode getErrorCode(const std::exception& error) {
  if (const auto* statusError = dynamic_cast<const StatusError*>(&error)) {
    return statusError->code();
  }
  const bool isOutOfMemory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  return isOutOfMemory ? ErrorCode::ResourceExhausted : ErrorCode::Unavailable;
}

}  // namespace

Coordinator::Coordinator(const JobRecord& record, const Path& outputDirectory, Platform& platform,
                         const Wakeup& controllerWakeup)
    : jobName_(record.manifest.name()),
      directory_(outputDirectory),
      inputFiles_(record.manifest.files()),
      workerOutputLocation_(platform.getWorkerOutputLocation()),
      platform_(platform),
      controllerWakeup_(controllerWakeup),
      stepLog_(outputDirectory),
      timeline_(outputDirectory),
      core_({.spec = record.manifest.spec(),
             .workersPerPod = record.getPodLaunchConfig().workers,
             .generation = record.generation,
             .isSpecNewerThanGeneration = record.isSpecNewerThanGeneration,
             .outcome = record.state.outcome,
             .lastLoggedStep = stepLog_.last(),
             .latestCheckpoint = findLatestCheckpoint(listOutputFiles(outputDirectory)),
             .hadCheckpoint = hadCheckpoint(outputDirectory, stepLog_),
             .pods = platform.observePods()},
            *this),
      publisher_(outputDirectory, stepLog_, core_, mutex_) {
  publisher_.discardStagedFiles(core_.getPodNumbers());
}

template <typename Request, typename Handler>
http::Response Coordinator::decodeAndHandle(const std::string& body, const Handler& handler) {
  Request request;
  try {
    request = decode<Request>(body);
  } catch (const InputError& error) {
    return http::makeProblemResponse(400, error.what());
  }
  // `pvcListing`, a pod's listing of the output directory, is trusted only if the directory is on a
  // PVC.
  if constexpr (requires { request.pvcListing.reset(); }) {
    if (workerOutputLocation_.access != DirectoryAccess::Pvc) request.pvcListing.reset();
  }
  try {
    if constexpr (std::same_as<Request, JoinRequest>) {
      return {.body = handler(request)};
    } else {
      return {.body = encode(handler(request))};
    }
  } catch (const InputError& error) {
    failJob(error);
    return http::makeProblemResponse(503, error.what());
  }
}

http::Response Coordinator::handleRequest(const std::string& route, const std::string& body) {
  std::optional<http::Response> response;
  const auto tryRoute = [&]<typename Owner, typename Response, typename Request>(
                            Owner* owner, Response (Owner::*handler)(const Request&)) {
    if (route != Request::kRoute) return;
    response = decodeAndHandle<Request>(body, std::bind_front(handler, owner));
  };
  tryRoute(this, &Coordinator::handleHeartbeat);
  tryRoute(this, &Coordinator::handleJoin);
  tryRoute(this, &Coordinator::handleStoreAccess);
  tryRoute(this, &Coordinator::handleGetAssignment);
  tryRoute(this, &Coordinator::handleFatalError);
  tryRoute(this, &Coordinator::handleWorkerExit);
  tryRoute(this, &Coordinator::handlePodReport);
  tryRoute(&publisher_, &Publisher::handleInputChecksums);
  tryRoute(&publisher_, &Publisher::handleCheckpointWritten);
  tryRoute(&publisher_, &Publisher::handleCorruptCheckpoint);
  tryRoute(&publisher_, &Publisher::handleModelWritten);
  tryRoute(&publisher_, &Publisher::handleMirror);
  return response ? std::move(*response)
                  : http::makeProblemResponse(404, "the coordinator has no such route");
}

Assignment Coordinator::handleGetAssignment(const GetAssignmentRequest& /*request*/) {
  Assignment assignment{.inputs = {inputFiles_.begin(), inputFiles_.end()},
                        .output = workerOutputLocation_};
  {
    const std::scoped_lock lock(mutex_);
    assignment.spec = core_.spec();
  }
  if (assignment.output.access == DirectoryAccess::Remote && !assignment.spec.isCommand()) {
    assignment.preprocessing = readStoredPreprocessing(directory_);
  }
  return assignment;
}

std::string Coordinator::handleJoin(const JoinRequest& request) {
  if (request.member.hostIdentity.size() > kMaxHostIdentityBytes) {
    return encode(JoinResponse{JoinAction::Exit});
  }
  std::unique_lock lock(mutex_);
  core_.handleJoin(request);
  JoinAction action{};
  stateChanged_.wait_for(lock, kLongPollTimeout, [&] {
    action = core_.getJoinAction(request.member.worker);
    return action != JoinAction::Wait;
  });
  if (action != JoinAction::Train) return encode(JoinResponse{action});
  if (encodedGeneration_ != core_.generation().number) {
    encodedTrainResponse_ = encode(core_.makeTrainResponse());
    encodedGeneration_ = core_.generation().number;
  }
  return encodedTrainResponse_;
}

HeartbeatResponse Coordinator::handleHeartbeat(const Heartbeat& request) {
  const std::scoped_lock lock(mutex_);
  return core_.handleHeartbeat(request);
}

StoreResponse Coordinator::handleStoreAccess(const StoreRequest& request) {
  std::unique_lock lock(mutex_);
  core_.handleStoreAccess(request);
  std::optional<StoreResponse> response;
  stateChanged_.wait_for(lock, kLongPollTimeout, [&] {
    response = core_.findStoreResponse(request);
    return response.has_value();
  });
  return std::move(response).value_or(StoreResponse());
}

Empty Coordinator::handleFatalError(const FatalErrorReport& request) {
  const std::scoped_lock lock(mutex_);
  core_.handleFatalError(request);
  return {};
}

Empty Coordinator::handleWorkerExit(const WorkerExited& request) {
  const std::scoped_lock lock(mutex_);
  core_.handleWorkerExit(request);
  return {};
}

PodCommand Coordinator::handlePodReport(const PodReport& request) {
  std::unique_lock lock(mutex_);
  if (!core_.handlePodReport(request)) return {};
  PodCommand command;
  const bool isIdle = !request.isRunning && !request.isDraining && !request.hasSucceeded;
  stateChanged_.wait_for(lock, isIdle ? kIdlePodPollTimeout : Duration(), [&] {
    command = core_.getPodCommand(request.pod);
    return command.kind != PodCommand::Kind::Continue;
  });
  return command;
}

void Coordinator::updateSpec(const JobSpec& spec) {
  const std::scoped_lock lock(mutex_);
  core_.updateSpec(spec);
}

void Coordinator::reopen() {
  const std::scoped_lock lock(mutex_);
  core_.reopen(findLatestCheckpoint(listOutputFiles(directory_)));
}

void Coordinator::failJob(const std::exception& error) {
  const std::scoped_lock lock(mutex_);
  if (!core_.hasOutputFailed()) logLine("{}: {}", jobName_, error.what());
  core_.failJob(getErrorCode(error), error.what());
}

Observation Coordinator::observe(const PodStates& pods) {
  const std::scoped_lock lock(mutex_);
  return core_.observe(pods);
}

void Coordinator::prepareActions(const PodActions& actions, bool isTerminating, int workersPerPod) {
  std::unique_lock lock(mutex_);
  core_.prepareActions(actions, isTerminating, workersPerPod);
  if (actions.remove.empty()) return;
  const std::set<int> livePods = core_.getPodNumbers();
  lock.unlock();
  publisher_.discardStagedFiles(livePods);
}

void Coordinator::populateStatus(JobStatus& status) {
  const std::scoped_lock lock(mutex_);
  core_.populateStatus(status);
}

void Coordinator::setStopped(bool isStopped) {
  const std::scoped_lock lock(mutex_);
  core_.setStopped(isStopped);
}

double Coordinator::samplesPerStep() {
  const std::scoped_lock lock(mutex_);
  return core_.samplesPerStep();
}

void Coordinator::storeGeneration(const Generation& next) {
  if (next.source == StateSource::Fresh) publisher_.markFirstCheckpointPending();
  platform_.storeGeneration(next);
}

void Coordinator::emitEvent(EventKind kind, const std::string& message) {
  logLine("{}: {}", jobName_, message);
  platform_.emitEvent(kind == EventKind::Failure, message);
}

void Coordinator::appendLogMessage(std::string_view message) {
  appendToJobLog(directory_, message);
}

void Coordinator::appendPodOutput(std::string_view lines) {
  appendOutputToJobLog(directory_, lines);
}

}  // namespace lockstep
