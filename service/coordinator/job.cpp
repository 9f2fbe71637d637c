#include "coordinator/job.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "protocol/file_names.h"
#include "protocol/json.h"
#include "results/job_log.h"
#include "results/report.h"

namespace lockstep {
namespace {

constexpr Duration kReconcileInterval = 100ms;
constexpr Duration kStatusInterval = 400ms;
constexpr Duration kReportInterval = 30s;

}  // namespace

Job::Job(const JobRecord& record, Path directory, FileDescriptor directoryLock,
         std::unique_ptr<Platform> platform, std::stop_token shutdown)
    : uid_(record.uid),
      name_(record.manifest.name()),
      namespaceName_(record.manifest.namespaceName()),
      secret_(record.secret),
      directory_(std::move(directory)),
      directoryLock_(std::move(directoryLock)),
      platform_(std::move(platform)),
      shutdown_(std::move(shutdown)),
      coordinator_(record, directory_, *platform_, wakeup_),
      shared_({record.manifest, record.status,
               std::max(record.revision, record.status.observedGeneration)}),
      deletionState_(record.deletionState),
      state_(record.state),
      status_(record.status),
      nextReportWrite_(Clock::now() + kReportInterval),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

bool Job::isStopped() {
  const auto shared = shared_.lock();
  return shared->status.isStopped() && shared->revision == shared->status.observedGeneration;
}

bool Job::isTtlExpired() {
  const auto shared = shared_.lock();
  const std::optional<int64_t> seconds = shared->manifest.spec().ttlSecondsAfterFinished;
  return seconds && shared->finishedAt && shared->revision == shared->status.observedGeneration &&
         getUnixSeconds() >= *shared->finishedAt + static_cast<double>(*seconds);
}

Job::~Job() {
  thread_.request_stop();
  wakeup_.notify();
}

Duration Job::getTimeInPhase() {
  return Clock::now() - shared_.lock()->phaseSince;
}

void Job::markDeleted(DeletionState deletionState) {
  const auto shared = shared_.lock();
  applySpec(*shared, shared->manifest.withSuspend(), 0);
  deletionState_ = deletionState;
}

void Job::updateManifest(const Manifest& manifest, int64_t revision) {
  const auto shared = shared_.lock();
  if (deletionState_ == DeletionState::Active) applySpec(*shared, manifest, revision);
}

void Job::applySpec(SharedState& shared, const Manifest& manifest, int64_t revision) {
  shared.manifest = manifest;
  shared.revision = std::max(shared.revision + 1, revision);
  coordinator_.updateSpec(manifest.spec());
  wakeup_.notify();
}

void Job::run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    bool isIdle = false;
    try {
      reconcileOnce();
      isIdle = status_.isStopped() && !isStateDirty_ && !shouldRestart(manifest().spec());
    } catch (const std::exception& error) {
      coordinator_.failJob(error);
    }
    platform_->waitForChange(wakeup_, Clock::now() + (isIdle ? 1h : kReconcileInterval));
    wakeup_.clear();
  }
}

// A failed job restarts after any spec change. A succeeded job restarts if its step count was
// raised.
bool Job::shouldRestart(const JobSpec& spec) const {
  if (spec.suspend || !status_.isStopped()) return false;
  if (state_.outcome == Phase::Failed) return changedSinceFailure_;
  return state_.outcome == Phase::Succeeded && !spec.isCommand() &&
         spec.training.totalSteps(state_.stepsPerEpoch) > status_.step;
}

void Job::reconcileOnce() {
  const SharedState snapshot = *shared_.lock();
  const JobSpec& spec = snapshot.manifest.spec();
  ControllerState previous = state_;
  if (snapshot.revision != snapshot.status.observedGeneration) {
    changedSinceFailure_ = state_.outcome == Phase::Failed;
  }
  if (shouldRestart(spec)) {
    changedSinceFailure_ = false;
    state_.reopen();
    status_.validation.reset();
    coordinator_.reopen();
  }

  // Pods are observed before the coordinator's state, so that a pod's final report is known
  // whenever its exit is.
  Observation observation = coordinator_.observe(platform_->observePods());
  observation.isShuttingDown = shutdown_.stop_requested();
  observation.isDownloadingUpload =
      snapshot.lastUploadProgress &&
      toSeconds(Clock::now() - *snapshot.lastUploadProgress) < spec.sync.stallTimeoutSeconds;
  const int desiredCount = getDesiredPodCount(spec, state_);
  if (const int allowed = platform_->reservePods(desiredCount, spec.getPodLaunchConfig().workers);
      allowed < desiredCount) {
    observation.allowedPodCount = allowed;
  }
  const PodActions actions = reconcile(spec, observation, state_);
  // This may be the job's last reconcile, so it releases its capacity now.
  if (state_.hasOutcome()) platform_->reservePods(0, 1);
  coordinator_.prepareActions(actions, /*isTerminating=*/getDesiredPodCount(spec, state_) == 0,
                              state_.podLaunchConfig.workers);
  if (!actions.remove.empty() && state_.podLaunchConfig != spec.getPodLaunchConfig())
    wakeup_.notify();
  coordinator_.populateStatus(status_);
  populatePhase(spec, observation, state_, status_);
  status_.observedGeneration = snapshot.revision;

  const bool isNewPhase = status_.phase != snapshot.status.phase;
  // A change of highestStep alone does not mark the state dirty, as it changes with every step.
  previous.highestStep = state_.highestStep;
  isStateDirty_ = isStateDirty_ || isNewPhase || state_ != previous;
  applyActions(actions, snapshot.manifest);
  // The previous `lockstep serve` process may have crashed after storing the phase but before
  // writing status.json.
  const bool isStatusFileStale = std::exchange(isFirstReconcile_, false) && !isPhaseInStatusFile();
  writeResults(isNewPhase || isStatusFileStale || status_.generation != snapshot.status.generation);
  coordinator_.setStopped(status_.isStopped());
  platform_->publishStatus(status_);

  const auto shared = shared_.lock();
  shared->status = status_;
  shared->finishedAt = state_.finishedAt;
  shared->hasDrainingPod = std::ranges::any_of(
      observation.pods, [](const PodObservation& pod) { return pod.isDraining && !pod.hasExited; });
  if (!isNewPhase) return;
  shared->phaseSince = Clock::now();
  phaseChanged_.notify();
}

// A failure to store the state, as on a full disk, must not prevent stopping pods and reporting the
// error.
void Job::applyActions(PodActions actions, const Manifest& manifest) {
  try {
    if (isStateDirty_) platform_->storeState(state_, status_);
    isStateDirty_ = false;
  } catch (const InputError& error) {
    coordinator_.failJob(error);
    actions.start.clear();  // A pod number must be stored before it is used.
  }
  platform_->apply(actions, manifest);
}

void Job::writeReportAndLog() try {
  appendToJobLog(
      directory_,
      fmt::format("{} at step {} of {}{}: {}", status_.conditions.front().type, status_.step,
                  status_.totalSteps,
                  status_.loss ? fmt::format(", with a loss of {:.4f}", *status_.loss) : "",
                  status_.conditions.front().message));
  writeReport(directory_, name_, status_, coordinator_.samplesPerStep());
} catch (const std::exception& error) {
  logLine("{}: cannot write report.html: {}", name_, error.what());
}

void Job::writeResults(bool statusChanged) {
  const TimePoint now = Clock::now();
  // The report is written first, so that it exists when a client sees a terminal phase.
  if (status_.isStopped() ? statusChanged
                          : status_.phase == Phase::Running && now >= nextReportWrite_) {
    nextReportWrite_ = now + kReportInterval;
    writeReportAndLog();
  }
  if (statusChanged || (now >= nextStatusWrite_ && !status_.isStopped())) {
    nextStatusWrite_ = now + kStatusInterval;
    writeStatus();
  }
}

bool Job::isPhaseInStatusFile() const try {
  constexpr size_t kMaxStatusBytes = size_t{64} << 20;
  return decode<JobStatus>(readText(directory_ / kStatusFile, kMaxStatusBytes)).phase ==
         status_.phase;
} catch (const InputError&) {
  return false;
}

void Job::writeStatus() try {
  // On a full disk, deleting the old status file frees the space for the final one.
  const Path file = directory_ / kStatusFile;
  std::error_code ignored;
  if (status_.phase == Phase::Failed &&
      std::filesystem::space(directory_, ignored).available == 0) {
    std::filesystem::remove(file, ignored);
  }
  replaceFile(file, toJsonString(status_, 2) + "\n", Durability::SurvivesCrash);
} catch (const InputError& error) {
  coordinator_.failJob(error);
}

}  // namespace lockstep
