// lockstep-worker runs one rank of a job or, with the backend `threads`, all the ranks of a pod.

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <ranges>

#include "base/checksum.h"
#include "base/error.h"
#include "base/log.h"
#include "collective/mpi.h"
#include "device/gpus.h"
#include "spec/spec_validation.h"
#include "strategies/worker.h"
#include "telemetry/shared_counters.h"
#include "train/stack_trace.h"
#include "train/trainer.h"

namespace lockstep {
namespace {

// Writes preprocessing.json to the staging directory, from which the coordinator moves it into the
// output directory. Returns false, and writes nothing, if the stored file has the same content.
bool stagePreprocessing(CoordinatorClient& client, const OutputDirectory& outputDirectory,
                        WorkerId worker, const Trainer& trainer,
                        const StoredPreprocessing& stored) {
  const std::string text = trainer.metadata().serialize();
  if (text == stored.modelMetadata) return false;
  outputDirectory.stage(client, getStagedPreprocessingName(worker), [&](const Path& path) {
    OutputFile file(path);
    file.write(text);
    file.sync();
  });
  return true;
}

// Reports the stalled thread's stack trace as the cause of a crash, so that its pod is replaced.
[[noreturn]] void exitStalledWorker(const WorkerEnv& workerEnv, pid_t threadId, Duration timeout) {
  const std::string cause =
      fmt::format("has stayed inside one step for {} (sync.stallTimeoutSeconds)\n{}",
                  formatSeconds(toSeconds(timeout)), captureStackTrace(threadId));
  // The coordinator is told first, because a blocked stderr may be what has stalled the thread.
  CoordinatorClient(workerEnv.coordinator).tryCall(WorkerExited{workerEnv.worker, cause}, 2s);
  alarm(2);  // SIGALRM ends the process if the logging below blocks.
  for (const auto line : cause | std::views::split('\n')) {
    if (!line.empty()) logLine("lockstep-worker: {}", std::string_view(line));
  }
  std::_Exit(EXIT_FAILURE);
}

// `finish` must not return: the Worker's destructor would block until a background thread has
// finished writing a checkpoint that is no longer needed.
void train(const WorkerEnv& workerEnv, Telemetry& telemetry, Mpi* mpi,
           const std::function<void(CoordinatorClient&, WorkerId)>& finish) {
  HeartbeatAgent heartbeatAgent(workerEnv, telemetry);
  runAndReportFatalError(heartbeatAgent, [&](CoordinatorClient& client) {
    const Assignment assignment = client.call(GetAssignmentRequest{workerEnv.worker});
    const JobSpec& spec = assignment.spec;
    std::optional<GpuLock> gpu;
    if (spec.usesGpus()) {
      checkGpuCount(getWorkersPerHost(spec));
      // The coordinator's address identifies the job.
      const std::string job = requireEnv(kCoordinatorEnvVar);
      gpu.emplace(Checksum().add(std::as_bytes(std::span(job))).toHex());
    }
    const std::unique_ptr<Device> device = gpu ? openGpu(gpu->index()) : openCpuDevice();
    const StoredPreprocessing stored = assignment.preprocessing
                                           ? *assignment.preprocessing
                                           : readStoredPreprocessing(assignment.output.path);
    InputFiles inputFiles(assignment.inputs);
    Trainer trainer(spec, *device, stored, &inputFiles);
    inputFiles.finishLoading();
    const OutputDirectory outputDirectory(assignment.output);
    InputChecksumsRequest inputs{inputFiles.checksums()};
    if (hasFittedPreprocessing(spec) &&
        stagePreprocessing(client, outputDirectory, workerEnv.worker, trainer, stored)) {
      inputs.preprocessingWriter = workerEnv.worker;
    }
    outputDirectory.callAndApplyFileOps(client, inputs);
    const std::unique_ptr<StateManager> stateManager = makeFlatStateManager(
        trainer, *device, spec.isSharded() ? std::optional(outputDirectory.path()) : std::nullopt);
    Worker worker({trainer, *stateManager, *device, heartbeatAgent, telemetry, outputDirectory, mpi,
                   std::bind_front(exitStalledWorker, workerEnv, gettid())});
    worker.run();
    finish(client, workerEnv.worker);
  });
}

// When the user runs mpirun directly, only rank 0 inherits these variables from lockstep-pod.
void broadcastEnv(Mpi& mpi) {
  for (const char* name : {kCoordinatorEnvVar, kSecretEnvVar, kPodEnvVar}) {
    setenv(name, mpi.broadcast(getEnvOr(name, "")).c_str(), /*replace=*/1);
  }
  setenv(kWorkerEnvVar, std::to_string(mpi.rank()).c_str(), /*replace=*/1);
  setenv(kAddressEnvVar, "127.0.0.1", /*replace=*/0);
  setenv(kMetricsUrlEnvVar, "", /*replace=*/0);
}

void runProcess() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::signal(SIGXFSZ, SIG_IGN);  // A write past the file size limit then fails with EFBIG.
  HeartbeatAgent::blockSignals();
  const std::string launcher = getEnvOr(kLauncherEnvVar, "");
  std::unique_ptr<Mpi> mpi = launcher == "mpi" ? openMpi() : nullptr;
  if (mpi) broadcastEnv(*mpi);
  const WorkerEnv first = WorkerEnv::fromEnvironment();
  prepareNccl(first.address);

  const int count = launcher == "threads" ? std::stoi(requireEnv(kWorkersPerPodEnvVar)) : 1;
  const SharedCounters counters = SharedCounters::attachToPod(first.worker.index + count);
  std::atomic<int> running = count;
  const auto finish = [&](CoordinatorClient& client, WorkerId worker) {
    if (--running > 0) {
      // Peers may be waiting for this rank to exit, but lockstep-pod detects only process exits, so
      // this thread reports its own exit to the coordinator.
      client.call(WorkerExited{worker});
      while (true) std::this_thread::sleep_for(1h);
    }
    mpi.reset();
    std::_Exit(EXIT_SUCCESS);
  };
  const auto trainWorker = [&](int offset) {
    WorkerEnv workerEnv = first;
    workerEnv.worker.index += offset;
    train(workerEnv, counters[workerEnv.worker.index], mpi.get(), finish);
  };
  for (int offset = 1; offset < count; ++offset) std::thread(trainWorker, offset).detach();
  trainWorker(0);
}

}  // namespace
}  // namespace lockstep

int main() try { lockstep::runProcess(); } catch (const std::exception& error) {
  lockstep::logLine("lockstep-worker: {}", error.what());
  std::_Exit(EXIT_FAILURE);
}
