#include "elastic/stall_watchdog.h"

#include <utility>

namespace lockstep {

StallWatchdog::StallWatchdog(Handler onStall)
    : onStall_(std::move(onStall)), thread_([this](const std::stop_token& stop) { run(stop); }) {}

void StallWatchdog::run(const std::stop_token& stop) {
  constexpr Duration kSampleInterval = 100ms;
  uint64_t lastArmCount = 0;
  Duration busyTime{};
  while (!stop.stop_requested()) {
    // Count iterations instead of reading the clock, to exclude time suspended by SIGSTOP.
    std::this_thread::sleep_for(kSampleInterval);
    const Duration timeout = timeout_;
    if (const uint64_t armCount = armCount_; std::exchange(lastArmCount, armCount) != armCount) {
      busyTime = {};
    } else if (activeCallCount_ == 0) {
      busyTime += kSampleInterval;
    }
    if (busyTime >= timeout) return onStall_(timeout);
  }
}

}  // namespace lockstep
