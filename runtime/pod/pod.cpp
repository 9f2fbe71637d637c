#include "pod/pod.h"

#include <memory>
#include <ranges>

#include "base/error.h"
#include "base/machine.h"
#include "pod/command_pod.h"
#include "pod/metrics.h"
#include "pod/worker_environment.h"
#include "telemetry/exposition.h"

namespace lockstep {
namespace {

bool isCrash(const ExitStatus& exit, const WorkerLaunch& launch) {
  // launch.stopSignal kills a worker only during startup, before the worker blocks that signal.
  // That is not a crash. mpirun reports it as exit code 128 + signal.
  return !exit.succeeded() && exit.code != kFatalErrorExitStatus &&
         exit.signal != launch.stopSignal && exit.code != 128 + launch.stopSignal;
}

}  // namespace

Pod::Pod()
    : coordinator_(getCoordinatorEndpoint()),
      job_(requireEnv(kJobEnvVar)),
      podIndex_(std::stoi(requireEnv(kPodEnvVar))),
      counters_(std::stoi(requireEnv(kWorkersPerPodEnvVar))),
      // On Kubernetes the pod IP is in the environment, so it is known even if the coordinator's
      // host name does not resolve.
      address_(getEnvOr(kAddressEnvVar, "")) {
  // Peers can reach this pod at the source address of its route to the coordinator.
  if (address_.empty()) address_ = getLocalAddressForPeer(coordinator_.url.host);
  if (const std::string pvcDirectory = getEnvOr(kPvcDirectoryEnvVar, ""); !pvcDirectory.empty()) {
    mirror_.emplace(coordinator_, pvcDirectory, podIndex_);
  }
  metrics_.emplace(
      address_, std::stoi(getEnvOr(kMetricsPortEnvVar, "0")),
      http::Handlers{.admitRequest = &http::Request::isReadOnly,
                     .handle = [this](const auto& request) { return serveMetrics(request); }});
}

bool Pod::run() {
  const std::string metricsUrl = metrics_->url() + "/metrics";
  Environment environment{{kAddressEnvVar, address_},
                          {kMetricsUrlEnvVar, metricsUrl},
                          {SharedCounters::kEnvVar, counters_.getEnvValue()}};
  CoordinatorClient client(coordinator_);
  std::optional<Assignment> assignment;
  while (!(assignment = client.tryCall(GetAssignmentRequest{{podIndex_}}, 2s))) {
    if (signals_.tryPop()) return true;
  }
  const std::string launcher = getEnvOr(kLauncherEnvVar, "");
  if (launcher == "command") {
    return CommandPod({coordinator_, podIndex_, address_, metricsUrl, environment}, *assignment,
                      counters_, signals_)
        .run();
  }
  try {
    environment = buildWorkerEnvironment(*assignment, environment);
  } catch (const InputError& error) {
    client.call(FatalErrorReport{.cause = error.what(), .code = error.code()});
    return true;
  }
  std::vector<WorkerLaunch> launches =
      planLaunches(launcher, static_cast<int>(counters_.all().size()));
  for (WorkerLaunch& launch : launches) launch.command.environment.insert_range(environment);
  return superviseWorkers(launches);
}

http::Response Pod::serveMetrics(const http::Request& request) const {
  if (request.path != "/metrics")
    return http::makeProblemResponse(404, "a pod serves only /metrics");
  return {.body = renderMetrics(job_, counters_.all()), .contentType = Exposition::kContentType};
}

bool Pod::superviseWorkers(const std::vector<WorkerLaunch>& launches) {
  auto children = launches | std::views::transform(&WorkerLaunch::command) |
                  std::views::transform(Process::start) | std::ranges::to<std::vector>();
  http::Client client(coordinator_);
  auto pollFds =
      children | std::views::transform(&Process::getPollFd) | std::ranges::to<std::vector>();
  pollFds.push_back(signals_.getPollFd());

  bool crashed = false;
  for (size_t running = children.size(); running > 0;) {
    if (!pollUntil(pollFds, Clock::now() + 1h)) continue;
    signals_.tryPop();
    for (auto&& [launch, child, pollFd] : std::views::zip(launches, children, pollFds)) {
      if (pollFd.revents == 0) continue;
      pollFd.fd = -1;
      --running;
      const ExitStatus exit = child.wait();
      const std::string crash = isCrash(exit, launch) ? exit.describe() : "";
      crashed = crashed || !crash.empty();
      for (int index = launch.firstWorker; index < launch.firstWorker + launch.workers; ++index) {
        client.post(std::string("/") + WorkerExited::kRoute,
                    encode(WorkerExited{{podIndex_, index}, crash}), 1s);
      }
    }
    // A pod is replaced as a unit, so stop its other workers. They drain gracefully even after a
    // crash, because they may have the only copies of the latest step.
    for (const auto& [launch, child] : std::views::zip(launches, children)) {
      child.signal(launch.stopSignal);
    }
  }
  return !crashed;
}

}  // namespace lockstep
