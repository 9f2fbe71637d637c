#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <print>
#include <span>
#include <vector>

// Keep these constants equal to those in loadtest/baselines/library.py.
constexpr std::array<size_t, 5> kSizes{1'000, 10'000, 100'000, 1'000'000, 10'000'000};
constexpr size_t kSubmissionCount = 16;   // Asynchronous all-reduces in flight.
constexpr int kSubmittedFloats = 10'000;  // The size of each of those all-reduces.
// The number of DDP wrappers to create and destroy when measuring leaked memory.
constexpr int kWrapperCount = 1'000;

// Times a call as `lockstep bench allreduce` does. Before each call, the buffer is filled and the
// ranks pass a barrier. The result is the median duration of the call on rank 0.
struct Timer {
  bool isRankZero;
  std::function<void()> barrier;
  std::function<void(double&)> broadcastFromRankZero;

  double measureMicroseconds(const std::function<void()>& call, std::span<float> buffer) const {
    constexpr double kTotalSeconds = 0.15;
    const double calls = std::clamp(kTotalSeconds / measureMedian(call, buffer, 3), 7.0, 20'000.0);
    return 1e6 * measureMedian(call, buffer, static_cast<size_t>(calls));
  }

  void print(const char* name, size_t size, const std::function<void()>& call,
             std::span<float> buffer = {}) const {
    const double time = measureMicroseconds(call, buffer);
    if (isRankZero) std::println("{},{},{}", name, size, time);
  }

  double measureMedian(const std::function<void()>& call, std::span<float> buffer,
                       size_t calls) const {
    std::vector<double> seconds(calls);
    for (double& duration : seconds) {
      std::ranges::fill(buffer, 1.0F);
      barrier();
      const auto start = std::chrono::steady_clock::now();
      call();
      duration = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    std::ranges::sort(seconds);
    broadcastFromRankZero(seconds[calls / 2]);
    return seconds[calls / 2];
  }
};
