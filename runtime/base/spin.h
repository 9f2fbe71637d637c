#pragma once

#include <immintrin.h>
#include <sched.h>

#include <thread>

#include "base/clock.h"

namespace lockstep {

// Polls `isReady` for about as long as a thread takes to sleep and wake up, and returns whether
// `isReady` became true. After `busyPollCount` polls it yields between polls, because the peer that
// it waits for may be scheduled on the same core.
template <typename Predicate>
bool spinUntil(int busyPollCount, const Predicate& isReady) {
  constexpr Duration kMaxSpinDuration = 200us;
  for (int poll = 0; poll < busyPollCount; ++poll) {
    if (isReady()) return true;
    _mm_pause();
  }
  const TimePoint deadline = Clock::now() + kMaxSpinDuration;
  while (!isReady()) {
    if (Clock::now() > deadline) return false;
    sched_yield();
  }
  return true;
}

// Polls `isReady` with short sleeps. Use it for an event that cannot wake a thread, such as the
// completion of a CUDA stream.
template <typename Predicate>
void sleepPollUntil(const Predicate& isReady) {
  if (spinUntil(/*busyPollCount=*/16, isReady)) return;
  while (!isReady()) std::this_thread::sleep_for(20us);
}

}  // namespace lockstep
