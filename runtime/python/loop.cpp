// The C functions behind lockstep/torch/protocol.py. A Worker runs in a coroutine, which suspends
// whenever it needs the script, so the script keeps its own loop.

#include <unistd.h>

#include <csignal>

#include "base/log.h"
#include "elastic/static_process_group.h"
#include "python/c_api.h"
#include "python/coroutine.h"
#include "python/torch_task.h"
#include "strategies/worker.h"

namespace lockstep {
namespace {

// Threads that Python and PyTorch have started do not block SIGTERM, so it needs a handler.
class ScopedDrainOnSigterm {
 public:
  ScopedDrainOnSigterm()
      : previousHandler_(
            std::signal(SIGTERM, [](int /*number*/) { HeartbeatAgent::requestDrain(); })) {
    pthread_sigmask(SIG_BLOCK, nullptr, &previousMask_);
    HeartbeatAgent::blockSignals();
  }

  ~ScopedDrainOnSigterm() {
    std::signal(SIGTERM, previousHandler_);
    pthread_sigmask(SIG_SETMASK, &previousMask_, nullptr);
  }

 private:
  sighandler_t previousHandler_;
  sigset_t previousMask_{};
};

// Logs the Python stack traces and exits, so that the worker is replaced.
[[noreturn]] void exitStalledScript(Duration timeout) {
  alarm(2);  // SIGALRM ends the process if the logging below blocks.
  logLine("lockstep: this worker has stayed inside one step for {} (sync.stallTimeoutSeconds)",
          formatSeconds(toSeconds(timeout)));
  std::ignore = raise(SIGRTMAX);  // protocol.py registers Python's faulthandler for this signal.
  std::_Exit(EXIT_FAILURE);
}

}  // namespace

// NOLINTNEXTLINE(misc-use-internal-linkage): the functions that take it would be hidden too.
class PythonLoop {
 public:
  PythonLoop(const LoopSettings& settings, LoopEvent& event) : settings_(settings), event_(event) {}

  void resume(LoopResponse response) {
    response_ = response;
    coroutine_.resume();
  }

  const ScriptCollectives::Gathered* allGather(ConstBytes local, int64_t tag, bool isLast) {
    worker_->timer().recordPhase(StepPhase::Update);
    const ScriptCollectives::Gathered* gathered = collectives_.allGather(local, tag, isLast);
    worker_->timer().recordPhase(StepPhase::Wait);
    return gathered;
  }

  std::span<const IndexRange> getMicroBatches(int64_t stepsDone) {
    return microBatches_ = task_->getMicroBatches(stepsDone);
  }

 private:
  LoopResponse yieldEvent() {
    // The script's code after an update, such as an evaluation or an export, has no timeout.
    if (event_.kind == LoopEventKind::Update) worker_->disarmWatchdog();
    coroutine_.suspend();
    return response_;
  }

  void runWorker() {
    WorkerEnv workerEnv = WorkerEnv::fromEnvironment();
    workerEnv.worker.index = std::stoi(requireEnv("LOCAL_RANK"));
    Telemetry& telemetry = getProcessTelemetry();
    telemetry.loop.set(ElasticLoopState::Training);
    HeartbeatAgent heartbeatAgent(workerEnv, telemetry);

    runAndReportFatalError(heartbeatAgent, [&](CoordinatorClient& client) {
      const Assignment assignment = client.call(GetAssignmentRequest{workerEnv.worker});
      TorchTask task(
          {settings_, event_, [this] { return yieldEvent(); }, collectives_, heartbeatAgent},
          assignment.spec);
      const std::unique_ptr<Device> device = openCpuDevice();
      const OutputDirectory directory(assignment.output);
      Worker worker({.task = task,
                     .stateManager = task,
                     .device = *device,
                     .heartbeatAgent = heartbeatAgent,
                     .telemetry = telemetry,
                     .outputDirectory = directory,
                     .onStall = exitStalledScript});
      task_ = &task;
      worker_ = &worker;
      worker.run();

      const auto participant = heartbeatAgent.participant();
      const bool hasFinishedTraining = participant->version().step >= settings_.totalSteps;
      event_.kind = LoopEventKind::Exit;
      event_.rank = hasFinishedTraining ? participant->rank() : -1;
      if (hasFinishedTraining) telemetry.loop.set(ElasticLoopState::Trained);
    });
  }

  // Declared first, because later members' threads and the coroutine inherit its signal mask.
  ScopedDrainOnSigterm drainOnSigterm_;
  const LoopSettings& settings_;
  LoopEvent& event_;
  LoopResponse response_ = LoopResponse::Done;
  const TorchTask* task_ = nullptr;
  Worker* worker_ = nullptr;
  std::vector<IndexRange> microBatches_;
  ScriptCollectives collectives_;
  Coroutine coroutine_{[this] { runWorker(); }};
};

// `settings` and `event` must outlive the loop. One thread makes all calls on it.
LOCKSTEP_PYTHON_API lockstepCreateLoop(const LoopSettings* settings, LoopEvent* event,
                                       PythonLoop** loop) {
  return catchErrorMessage([&] { *loop = new PythonLoop(*settings, *event); });
}

// Runs the protocol until the next event. After an error or LoopEventKind::Exit, destroy the loop.
LOCKSTEP_PYTHON_API lockstepResumeLoop(PythonLoop* loop, LoopResponse response) {
  return catchErrorMessage([&] { loop->resume(response); });
}

LOCKSTEP_PYTHON_API lockstepDestroyLoop(PythonLoop* loop) {
  return catchErrorMessage([&] { delete loop; });
}

// Calls ScriptCollectives::allGather during an Update or BeginGeneration event. `*sizes` is null
// after a failure. The results stay valid until the next call.
LOCKSTEP_PYTHON_API lockstepAllGatherInLoop(PythonLoop* loop, const std::byte* local, size_t bytes,
                                            int64_t tag, bool isLast, const int64_t** sizes,
                                            const std::byte** data) {
  return catchErrorMessage([&] {
    const ScriptCollectives::Gathered* gathered = loop->allGather({local, bytes}, tag, isLast);
    *sizes = gathered == nullptr ? nullptr : gathered->sizes.data();
    *data = gathered == nullptr ? nullptr : gathered->data.data();
  });
}

// Calls TorchTask::getMicroBatches. The result stays valid until the next call.
LOCKSTEP_PYTHON_API lockstepGetMicroBatches(PythonLoop* loop, int64_t stepsDone,
                                            const IndexRange** ranges, size_t* count) {
  return catchErrorMessage([&] {
    const std::span<const IndexRange> microBatches = loop->getMicroBatches(stepsDone);
    *ranges = microBatches.data();
    *count = microBatches.size();
  });
}

// Writes the dataset indices at the positions [begin, end) of the batch after `stepsDone` steps.
LOCKSTEP_PYTHON_API lockstepGetSampleIndices(const LoopSettings* settings, int64_t stepsDone,
                                             size_t begin, size_t end, size_t* indices) {
  return catchErrorMessage([&] {
    std::vector<size_t> result;
    makeSampleOrder(*settings).getSampleIndices(stepsDone, {begin, end}, result);
    std::ranges::copy(result, indices);
  });
}

}  // namespace lockstep
