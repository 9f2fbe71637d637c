#include "pod/command_pod.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/error.h"
#include "base/machine.h"
#include "pod/worker_environment.h"
#include "spec/env_expansion.h"

namespace lockstep {
namespace {

constexpr Duration kReportInterval = 100ms;
// A launcher such as torchrun takes longer than this to import PyTorch, so inspectProcesses()
// checks its arguments before it starts a worker.
constexpr Duration kInspectionInterval = 400ms;
constexpr size_t kMaxUnsentOutputBytes = size_t{1} << 20;

}  // namespace

CommandPod::CommandPod(PodEnv podEnv, Assignment assignment, const SharedCounters& counters,
                       const SignalQueue& signals)
    : podEnv_(std::move(podEnv)),
      counters_(counters),
      signals_(signals),
      client_(podEnv_.coordinator),
      assignment_(std::move(assignment)),
      report_{.pod = podEnv_.podIndex, .address = podEnv_.address} {}

void CommandPod::prepare() {
  const OutputDirectory directory(assignment_.output);
  directory.callAndApplyFileOps(client_, InputChecksumsRequest());
  if (assignment_.output.access == DirectoryAccess::Remote) {
    outputSync_.emplace(podEnv_.coordinator, directory.path());
  }
  workingDirectory_.emplace(assignment_);
  becomeSubreaper();
}

Command CommandPod::buildCommand(const PodCommand& podCommand, int index) {
  Environment variables = buildCommandVariables(assignment_, podCommand, index);
  variables.insert_range(podEnv_.environment);
  Command command{.environment = buildWorkerEnvironment(assignment_, std::move(variables))};
  for (const std::string& argument : assignment_.spec.command) {
    command.arguments.push_back(withContext(
        "spec.command", [&] { return expandReferences(argument, command.environment); }));
  }
  launcherSetup_->configure(command);
  return command;
}

void CommandPod::beginAttempt(const PodCommand& podCommand) {
  report_ = {.pod = podEnv_.podIndex,
             .attempt = podCommand.attempt,
             .rank = podCommand.rank,
             .pods = podCommand.pods,
             .address = podEnv_.address,
             .output = report_.output,
             .events = report_.events};
  // The mutable fields of the spec may have changed since the last attempt.
  if (!processes_.empty()) {
    assignment_ =
        client_.tryCall(GetAssignmentRequest{{podEnv_.podIndex}}, 1s).value_or(assignment_);
  }
  stepTracker_ = {};
  areResultsCollected_ = false;
  isStopRequested_ = false;
  killDeadline_ = TimePoint::max();
  processes_.clear();
  pendingStart_ = podCommand;
  for (int index = 0; index < workers(); ++index) {
    counters_[index].rank.set(podCommand.rank * workers() + index);
    counters_[index].workers.set(podCommand.pods * workers());
    counters_[index].loop.set(ElasticLoopState::None);
  }
}

void CommandPod::startWhenReady() {
  if (!pendingStart_ || (outputSync_ && !outputSync_->isDownloaded(pendingStart_->attempt))) return;
  const PodCommand podCommand = *std::exchange(pendingStart_, std::nullopt);
  launcherSetup_.emplace(assignment_.spec, podCommand);
  for (int index = 0; index == 0 || (index < workers() && !launcherSetup_->isPerPod()); ++index) {
    processes_.emplace_back(buildCommand(podCommand, index), podCommand.rank * workers() + index,
                            std::bind_front(&CommandPod::printOutput, this));
  }
}

void CommandPod::printOutput(int stream, std::string_view lines) {
  forwarder_.enqueue(stream, std::string(lines));
  stepTracker_.scanOutput(lines, Clock::now());
  // With a shared output directory, this pod's stdout and stderr already go to the job's log.
  const bool isInLog = assignment_.output.access == DirectoryAccess::Shared;
  if (!isInLog && report_.output.size() < kMaxUnsentOutputBytes) report_.output += lines;
}

void CommandPod::stopAllProcesses() {
  if (std::exchange(isStopRequested_, true)) return;
  pendingStart_.reset();
  for (ScriptProcess& process : processes_) process.stop(SIGTERM);
  killDeadline_ =
      Clock::now() + std::chrono::seconds(assignment_.spec.terminationGracePeriodSeconds);
}

void CommandPod::killAfterGracePeriod() {
  // Workers in the elastic training loop may have the only copies of a step, so they get no
  // SIGKILL. The controller kills them if they hang.
  if (Clock::now() <= killDeadline_ || (report_.usesElasticLoop && !report_.hasFinishedTraining))
    return;
  killDeadline_ = TimePoint::max();
  for (ScriptProcess& process : processes_) {
    if (process.exit()) continue;
    report_.events.push_back(
        fmt::format("rank {} did not exit within terminationGracePeriodSeconds ({} s) of SIGTERM, "
                    "and gets SIGKILL",
                    process.rank(), assignment_.spec.terminationGracePeriodSeconds));
    process.stop(SIGKILL);
  }
}

// Checks the arguments of each newly started launcher, and fails the attempt if a signal such as
// SIGSTOP has kept a process stopped for the stall timeout.
void CommandPod::inspectProcesses() {
  if (processes_.empty() || isStopRequested_ || !report_.isRunning ||
      Clock::now() < nextInspection_)
    return;
  nextInspection_ = Clock::now() + kInspectionInterval;
  try {
    for (const auto& arguments : monitor_.sample(Clock::now()))
      launcherSetup_->checkRunningProcess(arguments);
  } catch (const InputError& error) {
    return failJob(error);
  }
  // Within the elastic training loop, the coordinator detects a frozen worker by its heartbeats.
  for (int index = 0; index < workers(); ++index) {
    if (counters_[index].loop.get() == ElasticLoopState::Training) return;
  }
  const double timeoutSeconds = assignment_.spec.sync.stallTimeoutSeconds;
  for (const auto& [pid, process] : monitor_.descendants()) {
    if (process.stoppedFor < fromSeconds(timeoutSeconds)) continue;
    report_.failure = fmt::format(
        "process {} ({}) of pod {} is frozen: a signal has stopped it for sync.stallTimeoutSeconds "
        "({} s)",
        pid, process.name, podEnv_.podIndex, timeoutSeconds);
    report_.failedAt = getUnixSeconds() - timeoutSeconds;
    kill(pid, SIGKILL);
  }
}

void CommandPod::failJob(const InputError& error) {
  stopAllProcesses();
  report_.failure = error.what();
  client_.call(FatalErrorReport{.cause = error.what(), .code = error.code()});
}

// Performs the work that follows the exit of an attempt's processes, without blocking. Returns true
// once all orphans are dead, all output is written, and all results are collected and uploaded.
bool CommandPod::finishAttempt(bool hasSucceeded) {
  if (killOrphans()) return false;
  if (!areResultsCollected_) {
    if (!resultCollection_.valid()) {
      resultCollection_ = std::async(std::launch::async, &WorkingDirectory::collectResults,
                                     &*workingDirectory_, hasSucceeded);
    }
    if (resultCollection_.wait_for(10ms) != std::future_status::ready) return false;
    areResultsCollected_ = true;
    try {
      resultCollection_.get();
    } catch (const InputError& error) {
      failJob(error);
    }
  }
  return forwarder_.isFlushed() && (!outputSync_ || outputSync_->isFlushed(report_.attempt));
}

// Forwards output until `deadline`, until a process exits, or until a signal arrives.
void CommandPod::pollOutput(TimePoint deadline) {
  const auto running = [this] {
    return std::ranges::count_if(processes_, [](const auto& process) { return !process.exit(); });
  };
  for (const auto before = running(); running() == before && Clock::now() < deadline;) {
    std::vector pollFds{signals_.getPollFd()};
    const bool canRead = !forwarder_.isFull();
    for (const ScriptProcess& process : processes_) process.appendPollFds(pollFds, canRead);
    pollUntil(pollFds, deadline);
    reapOrphans(processes_);
    for (ScriptProcess& process : processes_) process.pollOutput(canRead);
    if (signals_.tryPop()) {
      report_.isDraining = true;
      return;
    }
  }
}

void CommandPod::updateReport() {
  report_.workers.clear();
  for (int index = 0; index < workers(); ++index) {
    const ElasticLoopState loop = counters_[index].loop.get();
    report_.usesElasticLoop = report_.usesElasticLoop || loop != ElasticLoopState::None;
    report_.hasFinishedTraining = report_.hasFinishedTraining || loop == ElasticLoopState::Trained;
    if (loop == ElasticLoopState::Training) continue;  // This worker sends heartbeats itself.
    const CommunicationTotals sent = counters_[index].getCommunicationTotals();
    const pid_t pid = processes_.empty() ? 0 : processes_[index % processes_.size()].pid();
    report_.workers.push_back({.worker = {podEnv_.podIndex, index},
                               .process = {getHostName(), pid, podEnv_.metricsUrl},
                               .counters = {sent.operations, sent.bytes, sent.seconds}});
  }

  report_.isRunning = pendingStart_.has_value();
  report_.secondsSinceStep = stepTracker_.getSecondsSinceStep(Clock::now());
  // A worker that was drained from the elastic training loop also exits with status 0.
  bool allSucceeded =
      !processes_.empty() && (report_.hasFinishedTraining || !report_.usesElasticLoop);
  for (const ScriptProcess& process : processes_) {
    report_.isRunning = report_.isRunning || !process.exit();
    allSucceeded = allSucceeded && process.hasCompleted();
    const std::string failure = process.describeFailure();
    if (!failure.empty() && (report_.failure.empty() || process.failedAt() < report_.failedAt)) {
      report_.failure = failure;
      report_.failedAt = process.failedAt();
    }
  }
  // The pod is reported as running until finishAttempt() is done, so that the coordinator can
  // neither restart the command nor mark the job as succeeded.
  if (!report_.isRunning && !processes_.empty() && !finishAttempt(allSucceeded)) {
    report_.isRunning = true;
    return;
  }
  report_.hasSucceeded = allSucceeded && report_.failure.empty();
  if (!report_.isRunning) report_.freePort = findFreePort(podEnv_.address);
}

void CommandPod::applyPodCommand(const PodCommand& podCommand) {
  report_.output.clear();
  report_.events.clear();
  jobUsesElasticLoop_ = podCommand.usesElasticLoop;
  if (podCommand.kind == PodCommand::Kind::Stop) {
    isReplacementRequested_ = podCommand.usesElasticLoop;
    stopAllProcesses();
  }
  if (podCommand.kind == PodCommand::Kind::Start && !report_.isDraining) beginAttempt(podCommand);
  startWhenReady();
}

void CommandPod::reportExitedWorkers() {
  for (int index = 0; index < workers(); ++index) {
    const bool isRunning = !processes_.empty() && !processes_[index % processes_.size()].exit();
    if (isRunning || !exitedWorkers_.insert(index).second) continue;
    client_.tryCall(
        WorkerExited{{podEnv_.podIndex, index}, report_.isDraining ? "" : report_.failure}, 1s);
  }
}

bool CommandPod::run() try {
  prepare();
  return superviseAttempts();
} catch (const InputError& error) {
  client_.call(FatalErrorReport{.cause = error.what(), .code = error.code()});
  return true;
}

bool CommandPod::superviseAttempts() {
  while (true) {
    inspectProcesses();
    updateReport();
    const bool usesElasticLoop = report_.usesElasticLoop || jobUsesElasticLoop_;
    const bool hasExitedLoopEarly =
        usesElasticLoop && !report_.hasFinishedTraining &&
        std::ranges::any_of(
            processes_, [](const ScriptProcess& process) { return process.exit().has_value(); });
    // A worker ID joins the elastic training loop only once, so a retry needs a new pod.
    const bool mustBeReplaced = hasExitedLoopEarly || isReplacementRequested_ ||
                                (usesElasticLoop && !report_.failure.empty());
    if (report_.isDraining || !report_.failure.empty() || mustBeReplaced) stopAllProcesses();
    killAfterGracePeriod();
    // Report exits early, so that peers stop waiting for these workers. After training, no peer
    // waits, and the report is deferred because the pod must first upload its results.
    if (mustBeReplaced && !report_.hasFinishedTraining) reportExitedWorkers();

    const bool shouldExit = !report_.isRunning && (report_.isDraining || mustBeReplaced);
    if (const auto podCommand = client_.tryCall(report_, 1s)) applyPodCommand(*podCommand);
    if (shouldExit) {
      reportExitedWorkers();
      return report_.isDraining || report_.failure.empty();
    }
    const bool isWaitingForStart = !report_.isRunning && !report_.hasSucceeded;
    pollOutput(Clock::now() + (isWaitingForStart ? 1ms : kReportInterval));
  }
}

}  // namespace lockstep
