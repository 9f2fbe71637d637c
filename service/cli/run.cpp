#include <unistd.h>

#include <csignal>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "cli/commands.h"
#include "cli/display.h"
#include "local/local_service.h"

namespace lockstep {

namespace {

// When the user runs mpirun directly, each MPI rank is one worker of the job, and rank 0 also runs
// the job's coordinator and controller (LocalService).
ManifestArguments applyMpirunSettings(ManifestArguments arguments) {
  if (!isUnderMpirun()) return arguments;
  if (requireEnv("OMPI_COMM_WORLD_RANK") != "0") {
    setenv(kLauncherEnvVar, "mpi", /*replace=*/1);
    const Path worker = getInstalledPath("bin/lockstep-worker");
    checkSyscall(execl(worker.c_str(), worker.c_str(), nullptr), "exec");
  }
  const std::string ranks = requireEnv("OMPI_COMM_WORLD_SIZE");
  arguments.settings.append_range(
      std::vector<std::string>{"sync.backend=mpi", "workersPerPod=1", "replicas=" + ranks,
                               "minReplicas=" + ranks, "backoffLimit=0"});
  return arguments;
}

std::string getRunListenAddress(const RunArguments& arguments) {
  if (!arguments.address.empty()) return arguments.address;
  const bool spansHosts =
      getEnvOr("OMPI_COMM_WORLD_SIZE", "") != getEnvOr("OMPI_COMM_WORLD_LOCAL_SIZE", "");
  return spansHosts ? findExternalAddress() : "127.0.0.1";
}

}  // namespace

int runJob(const RunArguments& arguments) {
  constexpr int kSignalExitBase = 128;
  const TimePoint startTime = Clock::now();
  const auto [file, settings] = applyMpirunSettings(arguments.manifest);
  const Manifest manifest = Manifest::load(file, settings);
  const Path directory = arguments.output.empty() ? "runs/" + manifest.name() : arguments.output;
  const SignalQueue signals{SIGINT, SIGTERM, SIGHUP};
  LocalService service({});
  const http::Server server(getRunListenAddress(arguments), 0, service.jobs().makeHandlers());
  service.start(server.url());
  Job& job = *service.create(manifest, directory, arguments.fresh);

  ProgressDisplay display;
  int stopSignal = 0;
  JobStatus status;
  while (!(status = job.status()).isStopped()) {
    display.show(status);
    std::array watched{signals.getPollFd(), job.phaseChanges().getPollFd()};
    pollUntil(watched, Clock::now() + 200ms);
    job.phaseChanges().clear();
    if (const std::optional<int> signal = signals.tryPop()) {
      // The kernel kills the pods when this process exits.
      if (stopSignal == *signal && *signal == SIGINT) std::_Exit(kSignalExitBase + SIGINT);
      // Process supervisors often send their signal twice, so only SIGINT is handled again.
      if (stopSignal != 0 && *signal != SIGINT) continue;
      stopSignal = *signal;
      // A job with spec.command has a totalSteps only if it uses lockstep.torch.train, which saves
      // checkpoints.
      const bool savesCheckpoint = !manifest.spec().isCommand() || status.totalSteps > 0;
      logLine("{}: {}; press Ctrl-C again to exit immediately", manifest.name(),
              savesCheckpoint ? "saving a checkpoint and stopping"
                              : "stopping the command with SIGTERM");
      service.beginShutdown();
      service.patch(job, R"({"spec": {"suspend": true}})");
    }
  }

  if (status.phase == Phase::Failed) {
    logLine("lockstep: {} {}", manifest.name(), describeStopReason(status));
    return kExitJobFailed;
  }
  if (status.phase == Phase::Suspended) {
    logLine("{}: {}; {}", manifest.name(), describeStopReason(status),
            stopSignal != 0 ? "the same command resumes it" : "spec.suspend is true");
    return stopSignal != 0 ? kSignalExitBase + stopSignal : 0;
  }
  showSummary(status, toSeconds(Clock::now() - startTime));
  logLine("The {} and report.html are in {}.", manifest.spec().isCommand() ? "results" : "model",
          directory.string());
  return 0;
}

}  // namespace lockstep
