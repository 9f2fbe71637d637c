#include "local/local_platform.h"

#include <csignal>

#include <fmt/core.h>

#include "base/proc_fs.h"
#include "coordinator/job_table.h"
#include "elastic/drain_service.h"
#include "local/inherited_environment.h"
#include "protocol/file_names.h"

namespace lockstep {

LocalPlatform::LocalPlatform(JobDatabase& database, WorkerQuota& quota, const JobRecord& job,
                             PodOptions options)
    : database_(database),
      quota_(quota),
      workersPerPod_(job.getPodLaunchConfig().workers),
      isCommand_(job.manifest.spec().isCommand()),
      uid_(job.uid),
      options_(std::move(options)),
      command_{.arguments = {getInstalledPath("bin/lockstep-pod")},
               .environment = selectInheritedEnvironment(options_.outlivesService),
               .diesWithParent = !options_.outlivesService,
               .inheritsEnvironment = false} {
  Environment& environment = command_.environment;
  environment[kCoordinatorEnvVar] =
      fmt::format("{}{}{}", options_.serviceUrl, kCoordinatorPathPrefix, uid_);
  environment[kSecretEnvVar] = job.secret;
  environment[kJobEnvVar] = job.manifest.name();
  environment[kCollectResultsEnvVar] = options_.outlivesService ? "1" : "";
  environment[kStateDirectoryEnvVar] = options_.stateDirectory;
  if (!options_.wrapper.empty()) {
    command_.arguments.insert(command_.arguments.begin(), options_.wrapper);
  }
  for (const PodRecord& pod : database.listPods(uid_)) {
    const auto& process = pods_[pod.number] = Process::adopt(pod.pid, pod.startTime);
    // The previous service process may have crashed after storing the pod in stoppingPods but
    // before sending SIGTERM.
    if (process && job.state.stoppingPods.contains(pod.number)) process->signal(SIGTERM);
  }
  quotaAllocationId_ =
      quota.addJob(static_cast<int>(pods_.size()) * workersPerPod_,
                   getDesiredPodCount(job.manifest.spec(), job.state) * workersPerPod_);
}

int LocalPlatform::reservePods(int desiredCount, int workersPerPod) {
  const auto running = static_cast<int>(pods_.size() - exitedPods_.size());
  return quota_.requestWorkers(quotaAllocationId_, running * workersPerPod_,
                               desiredCount * workersPerPod) /
         workersPerPod;
}

PodStates LocalPlatform::observePods() {
  PodStates states;
  for (auto& [number, process] : pods_) {
    states[number].exit =
        process ? process->tryWait() : ExitStatus{.code = ExitStatus::kUnknownCode};
    const std::optional<ExitStatus>& exit = states[number].exit;
    if (exit && exitedPods_.insert(number).second && isCommand_ && !exit->succeeded())
      killOrphansOfPod(number);
  }
  return states;
}

// Kills the processes that a dead pod has left behind, identified by their environment. Those
// outside its command's process group, such as torchrun's workers, would otherwise keep training
// beside their replacements.
void LocalPlatform::killOrphansOfPod(int number) const {
  const std::string secretEntry =
      fmt::format("{}={}", kSecretEnvVar, command_.environment.at(kSecretEnvVar));
  const std::string podEntry = fmt::format("{}={}", kPodEnvVar, number);
  for (const pid_t pid : listProcessIds()) {
    const std::vector<std::string> entries = readProcessStrings(pid, "environ");
    if (std::ranges::contains(entries, secretEntry) && std::ranges::contains(entries, podEntry))
      kill(pid, SIGKILL);
  }
}

void LocalPlatform::startPod(int number, const PodLaunchConfig& launchConfig) {
  workersPerPod_ = launchConfig.workers;
  Command command = command_;
  command.environment[kWorkersPerPodEnvVar] = std::to_string(launchConfig.workers);
  command.environment[kLauncherEnvVar] = launchConfig.launcher;
  command.environment[kPodEnvVar] = std::to_string(number);
  std::optional<OutputFile> log;
  if (options_.outlivesService) {
    command.output =
        &log.emplace(options_.directory / kLogFile, OutputFile::Mode::Append).descriptor();
  }
  const Process& process = pods_[number].emplace(Process::start(command));
  database_.insertPod(uid_, {number, process.pid(), process.getStartTime(), options_.serviceUrl});
}

void LocalPlatform::apply(const PodActions& actions, const Manifest& manifest) {
  for (const int number : actions.stop) pods_.at(number)->signal(SIGTERM);
  for (const int number : actions.kill) pods_.at(number)->signal(SIGKILL);
  for (const int number : actions.remove) {
    pods_.erase(number);
    exitedPods_.erase(number);
    database_.deletePod(uid_, number);
  }
  for (const int number : actions.start) startPod(number, manifest.spec().getPodLaunchConfig());
}

void LocalPlatform::waitForChange(const Wakeup& wakeup, TimePoint deadline) {
  std::vector<pollfd> pollFds{wakeup.getPollFd()};
  for (const auto& [number, process] : pods_) {
    if (process && !exitedPods_.contains(number)) pollFds.push_back(process->getPollFd());
  }
  pollUntil(pollFds, deadline);
}

void LocalPlatform::storeGeneration(const Generation& generation) {
  database_.storeGeneration(uid_, generation);
}

void LocalPlatform::storeState(const ControllerState& state, const JobStatus& status) {
  database_.storeState(uid_, state, status);
}

}  // namespace lockstep
