// The parts of CoordinatorCore that form generations and serve the controller. request_handlers.cpp
// has the parts that handle requests from workers and pods.

#include "core/coordinator_core.h"

#include <algorithm>
#include <csignal>
#include <limits>
#include <ranges>

#include <fmt/core.h>

namespace lockstep {
namespace {

// A new job record on an existing output directory must not reuse the generation numbers that are
// in the directory's step log and checkpoints.
Generation getLastGeneration(const CoordinatorCore::InitialState& initial) {
  const int64_t numberInFiles =
      std::max(initial.lastLoggedStep.generation, initial.latestCheckpoint.generation);
  return numberInFiles > initial.generation.number ? Generation{.number = numberInFiles}
                                                   : initial.generation;
}

}  // namespace

CoordinatorCore::CoordinatorCore(const InitialState& initial, CoordinatorEffects& effects)
    : effects_(effects),
      spec_(initial.spec),
      generationSpec_(initial.spec),
      workersPerPod_(initial.workersPerPod),
      membership_(getLastGeneration(initial)),
      progress_(initial.lastLoggedStep, initial.generation),
      outcome_{.hasSucceeded = initial.outcome == Phase::Succeeded},
      isTerminating_(initial.outcome != Phase::Pending || initial.spec.suspend),
      startTime_(effects.getUnixTime()) {
  membership_.setCheckpoint(initial.latestCheckpoint);
  if (initial.hadCheckpoint) membership_.markHadCheckpoint();
  for (const auto& [number, state] : initial.pods) {
    pods_[number].hasJoined = !state.pendingReason;
    const Duration reconnectTimeout =
        fromSeconds(state.hasRoutingDelay ? spec_.sync.stallTimeoutSeconds : 0);
    for (int index = 0; !state.exit && index < workersPerPod_; ++index) {
      membership_.adoptWorker({number, index}, reconnectTimeout);
    }
  }
  // The members may have joined the stored generation under an earlier spec.
  if (initial.isSpecNewerThanGeneration) membership_.requestReconfigure();
}

std::set<int> CoordinatorCore::getPodNumbers() const {
  return pods_ | std::views::keys | std::ranges::to<std::set>();
}

void CoordinatorCore::recordEvent(EventKind kind, const std::string& message) {
  effects_.emitEvent(kind, message);
  if (outcome_.hasOutputFailed) return;
  effects_.appendEvent({effects_.getUnixTime(), kind, message});
  effects_.appendLogMessage(message);
}

void CoordinatorCore::advanceMembership() {
  membership_.setConfig({.minWorkerCount = canStartWork() ? spec_.minReplicas * spec_.workersPerPod
                                                          : std::numeric_limits<int>::max(),
                         .heartbeatTimeout = fromSeconds(spec_.sync.heartbeatTimeoutSeconds),
                         .stallTimeout = fromSeconds(spec_.sync.stallTimeoutSeconds),
                         .isJobFinished = isFinished(),
                         .isStateSharded = spec_.isSharded()});
  for (const std::string& message : membership_.resolveUnreachableReports()) {
    recordEvent(EventKind::Failure, message);
  }
  try {
    const auto store = [&](const Generation& next) { effects_.storeGeneration(next); };
    if (membership_.formGeneration(store)) onGenerationFormed();
  } catch (const StoreUnavailable&) {
    // The workers keep waiting, and the next reconcile retries.
  }
  if (membership_.isStateLost()) {
    setFatalError(
        ErrorCode::DataLoss,
        "the job's checkpoints are all corrupt or missing, and no worker holds its state; "
        "restore a checkpoint to checkpoints/, or start from step 0 with --fresh or as a "
        "new job");
    effects_.wakeController();
  }
  // Waking every pending request at each join would take quadratic time in the worker count.
  const std::tuple state(generation().number, membership_.isIntact(), isFinished());
  if (std::exchange(lastNotifiedState_, state) != state || membership_.isDraining()) {
    effects_.wakePendingRequests();
  }
}

void CoordinatorCore::onGenerationFormed() {
  const Generation& formed = generation();
  store_.reset(formed);
  generationSpec_ = spec_;
  for (const MemberInfo& member : formed.members) pods_[member.worker.pod].hasJoined = true;
  recordTimeBreakdown(/*force=*/true);
  progress_.beginGeneration(formed, effects_.getUnixTime());
  lastTotals_.workers = progress_.getMemberTimeBreakdowns();
  effects_.wakeController();
  const size_t size = formed.members.size();
  recordEvent(EventKind::Change,
              fmt::format("generation {}: {} {} from {}step {}", formed.number, size,
                          size == 1 ? "worker" : "workers",
                          formed.source == StateSource::Checkpoint ? "the checkpoint of " : "",
                          formed.start.step));
}

void CoordinatorCore::advanceCommand() {
  std::set<int> livePods;
  for (const auto& [number, pod] : pods_) {
    if (!pod.hasExited) livePods.insert(number);
  }
  const auto [failure, hasChanged, isRetryAfterTraining, podEvents] =
      supervisor_.advance(spec_, std::move(livePods), canStartWork(), generation(),
                          outcome_.model.has_value(), effects_.getMonotonicTime());
  for (const std::string& message : podEvents) recordEvent(EventKind::Failure, message);
  if (isRetryAfterTraining) {
    // The new workers load the final checkpoint and publish the model again, so that train()
    // returns.
    outcome_.model.reset();
    outcome_.hasSucceeded = false;
    advanceMembership();
    recordEvent(EventKind::Change,
                "a rank did not finish its script after training; the next attempt starts from the "
                "final checkpoint");
  }
  if (!failure.empty()) {
    recordEvent(EventKind::Failure, failure.substr(0, failure.find('\n')));
    effects_.wakeController();
  }
  if (!hasChanged) return;
  effects_.wakePendingRequests();
  effects_.wakeController();
  const Gang& gang = supervisor_.gang();
  if (!gang.isRunning() || gang.usesElasticLoop()) return;

  // For a command without the elastic training loop, the status shows each attempt as a generation.
  Generation attempt{.number = gang.attempt(), .source = StateSource::Member};
  for (const int pod : gang.getPodsByRank()) {
    for (int index = 0; index < workersPerPod_; ++index) attempt.members.push_back({{pod, index}});
  }
  progress_.beginGeneration(attempt, effects_.getUnixTime());
  recordEvent(EventKind::Change,
              fmt::format("attempt {}: {} processes", attempt.number, attempt.members.size()));
}

void CoordinatorCore::recordTimeBreakdown(bool force) {
  const double now = effects_.getUnixTime();
  // Each timeline interval lasts 1% of the run so far, so the interval count grows logarithmically.
  if (!force && now - lastTotals_.end < std::max(0.3, (now - startTime_) / 100)) return;
  const TimeBreakdowns totals = progress_.getMemberTimeBreakdowns();
  const TimelineInterval interval{lastTotals_.end, now,
                                  subtractTimeBreakdowns(lastTotals_.workers, totals)};
  lastTotals_ = {.end = now, .workers = totals};
  const auto isActive = [](const auto& entry) { return entry.second.total() > 0; };
  if (!outcome_.hasOutputFailed && std::ranges::any_of(interval.workers, isActive)) {
    effects_.appendInterval(interval);
  }
}

void CoordinatorCore::updateSpec(const JobSpec& spec) {
  if (spec.training != spec_.training || spec.sync != spec_.sync ||
      spec.checkpoint != spec_.checkpoint) {
    membership_.requestReconfigure();
  }
  spec_ = spec;
}

void CoordinatorCore::reopen(StateVersion latestCheckpoint) {
  outcome_ = {};
  membership_.setCheckpoint(latestCheckpoint);
}

void CoordinatorCore::setFatalError(ErrorCode code, const std::string& message) {
  if (!outcome_.fatalError.empty()) return;
  outcome_.fatalError = message;
  outcome_.fatalErrorCode = code;
}

void CoordinatorCore::failJob(ErrorCode code, const std::string& message) {
  setFatalError(code, message);
  if (!std::exchange(outcome_.hasOutputFailed, true)) effects_.wakeController();
  advanceMembership();
}

void CoordinatorCore::recordPodExit(int number, const PodState& state) {
  PodTracking& pod = pods_[number];
  if (std::exchange(pod.hasExited, true)) return;
  for (int index = 0; index < workersPerPod_; ++index) membership_.removeWorker({number, index});
  const bool isGraceful = state.exit->succeeded() || state.exit->signal == SIGTERM ||
                          pod.exitedWorkerCount >= workersPerPod_;
  if (!state.cause.empty() || (pod.crashMessage.empty() && !isGraceful && !state.isDisrupted)) {
    pod.crashMessage = fmt::format("pod {} {}", number,
                                   state.cause.empty() ? state.exit->describe() : state.cause);
    recordEvent(EventKind::Failure, pod.crashMessage);
  }
  if (!state.terminationMessage.empty() && !outcome_.hasOutputFailed) {
    effects_.appendLogMessage(fmt::format("pod {} printed: {}", number, state.terminationMessage));
  }
}

PodObservation CoordinatorCore::observePod(int number, const PodState& state) {
  if (state.exit) recordPodExit(number, state);
  PodTracking& pod = pods_[number];
  if (std::exchange(pod.isPending, state.pendingReason.has_value()) && !pod.isPending) {
    for (int index = 0; index < workersPerPod_; ++index) {
      membership_.resetStartupTimeout({number, index});
    }
  }
  return {.number = number,
          .hasExited = state.exit || number == finalMirrorPod_,
          .crashMessage = pod.crashMessage,
          .hasJoined = pod.hasJoined,
          .isDraining = pod.isDraining,
          .isSafeToKill = true,
          .isDisrupted = state.isDisrupted,
          .pendingReason = state.pendingReason};
}

Observation CoordinatorCore::observe(const PodStates& pods) {
  Observation observation{.unixTime = effects_.getUnixTime()};
  std::vector<PodObservation>& observedPods = observation.pods;
  for (const auto& [number, state] : pods) observedPods.push_back(observePod(number, state));
  for (const std::string& message : membership_.tick(effects_.getMonotonicTime())) {
    recordEvent(EventKind::Failure, message);
  }
  advanceMembership();
  for (const auto& [worker, health] : membership_.getMemberHealth()) {
    const auto pod =
        std::ranges::lower_bound(observedPods, worker.pod, {}, &PodObservation::number);
    if (pod == observedPods.end() || pod->number != worker.pod) continue;
    pod->isDraining = pod->isDraining || health.isDraining;
    pod->isUnresponsive = pod->isUnresponsive || health.isUnresponsive;
    pod->isStallTimeoutExceeded = pod->isStallTimeoutExceeded || health.isStallTimeoutExceeded;
    pod->isSafeToKill = pod->isSafeToKill && health.isSafeToKill;
  }
  progress_.updateStraggler(observation.unixTime);
  recordTimeBreakdown(/*force=*/std::ranges::all_of(observedPods, &PodObservation::hasExited));
  observation.step = progress_.step();
  observation.isTraining = membership_.isIntact();
  observation.isResultPublished = outcome_.model.has_value();
  observation.fatalError = outcome_.fatalError;
  observation.fatalErrorCode = outcome_.fatalErrorCode;
  observation.hasDiverged = outcome_.hasDiverged;
  observation.stepsPerEpoch = progress_.stepsPerEpoch();
  if (spec_.isCommand()) {
    supervisor_.markUnresponsivePods(observedPods);
    advanceCommand();
    supervisor_.populateObservation(observation);
  }
  return observation;
}

void CoordinatorCore::prepareActions(const PodActions& actions, bool isTerminating,
                                     int workersPerPod) {
  workersPerPod_ = workersPerPod;
  isTerminating_ = isTerminating;
  if (!actions.start.empty()) finalMirrorPod_.reset();
  for (const int number : actions.start) {
    pods_[number] = {};
    for (int index = 0; index < workersPerPod_; ++index) membership_.addWorker({number, index});
  }
  for (const int number : actions.remove) pods_.erase(number);
  // A suspended job reports the step from which it will resume.
  if (spec_.suspend && pods_.empty() && membership_.checkpoint().exists()) {
    progress_.rollBackTo(membership_.checkpoint().step);
  }
  advanceMembership();
  supervisor_.setRestartAllowed(actions.canRestartScript);
  if (spec_.isCommand()) advanceCommand();
}

void CoordinatorCore::populateStatus(JobStatus& status) const {
  progress_.populateStatus(spec_.training, isTerminating_, status);
  if (!isTerminating_ && !membership_.isIntact()) {
    status.samplesPerSecond = 0;
    status.secondsLeft.reset();
  }
  if (outcome_.model) {
    status.step = outcome_.model->version.step;
    status.validation = outcome_.model->validation;
  }
}

}  // namespace lockstep
