#pragma once

#include <chrono>

namespace lockstep {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using TimePoint = Clock::time_point;
using namespace std::chrono_literals;

inline double toSeconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

inline Duration fromSeconds(double seconds) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

// Returns the wall-clock time in seconds since the Unix epoch, with microsecond resolution.
inline double getUnixSeconds() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return static_cast<double>(now / 1us) / 1e6;
}

}  // namespace lockstep
