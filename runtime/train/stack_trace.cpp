#include "train/stack_trace.h"

#include <unistd.h>

#include <csignal>
#include <fstream>
#include <mutex>
#include <semaphore>
#include <stacktrace>

#include <fmt/core.h>

#include "base/clock.h"

namespace lockstep {
namespace {

std::stacktrace capturedTrace;
std::binary_semaphore traceCaptured(0);

void captureOwnStack(int /*signal*/) {
  capturedTrace = std::stacktrace::current(/*skip=*/1);
  traceCaptured.release();
}

// Each frame is truncated, because the name of a template can fill an entire error message.
std::string formatStackTrace(const std::stacktrace& trace) {
  std::string text;
  for (const std::stacktrace_entry& frame : trace) {
    text += fmt::format("{}  {:.120}", text.empty() ? "" : "\n", std::to_string(frame));
  }
  return text;
}

}  // namespace

std::string captureStackTrace(pid_t threadId) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  std::signal(SIGRTMIN, captureOwnStack);
  tgkill(getpid(), threadId, SIGRTMIN);
  if (traceCaptured.try_acquire_for(2s)) return formatStackTrace(capturedTrace);
  std::string kernelFunction = "unknown";
  std::ifstream(fmt::format("/proc/self/task/{}/wchan", threadId)) >> kernelFunction;
  return fmt::format(
      "no stack trace: the thread does not handle signals, and waits in the kernel function {}",
      kernelFunction);
}

}  // namespace lockstep
