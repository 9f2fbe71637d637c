#pragma once

#include <atomic>
#include <functional>
#include <thread>

#include "base/clock.h"

namespace lockstep {

// Detects a training step that exceeds its timeout. It excludes waits for peers, for which the
// communicator has its own timeout, and the time that the process is suspended, as by SIGSTOP.
class StallWatchdog {
 public:
  // Runs on the watchdog's thread, at most once.
  using Handler = std::function<void(Duration timeout)>;

  explicit StallWatchdog(Handler onStall);

  // Starts to time a new step.
  void arm(Duration timeout) {
    ++armCount_;
    timeout_ = timeout;
  }
  void disarm() { arm(Duration::max()); }
  // Pass this as CommunicatorOptions::activeCallCount. The timer pauses while it is nonzero.
  std::atomic<int>& activeCallCount() { return activeCallCount_; }

 private:
  void run(const std::stop_token& stop);

  Handler onStall_;
  std::atomic<Duration> timeout_ = Duration::max();
  std::atomic<uint64_t> armCount_ = 0;
  std::atomic<int> activeCallCount_ = 0;
  std::jthread thread_;
};

}  // namespace lockstep
