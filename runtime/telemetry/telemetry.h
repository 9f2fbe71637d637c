#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>
#include <utility>

#include "base/clock.h"

namespace lockstep {

// Each enum is followed by the metric label values of its enumerators.
enum class Operation : uint8_t {
  AllReduce,
  Broadcast,
  AllGather,
  ReduceScatter,
  Barrier,
  Send,
  Receive
};
constexpr std::array<std::string_view, 7> kOperationNames{
    "allReduce", "broadcast", "allGather", "reduceScatter", "barrier", "send", "receive"};

enum class BackendKind : uint8_t { Shm, Gloo, Nccl, Threads, Mpi };
constexpr std::array<std::string_view, 5> kBackendNames{"shm", "gloo", "nccl", "threads", "mpi"};

enum class StepPhase : uint8_t { Data, Compute, Wait, Update };
constexpr std::array<std::string_view, 4> kStepPhaseNames{"data", "compute", "wait", "update"};

// The progress of a `spec.command` process through the elastic training loop, lockstep.torch.train.
enum class ElasticLoopState : uint8_t { None, Training, Trained };

// An atomic with one writer at a time and any number of readers. Relaxed ordering makes it as cheap
// as a plain variable.
template <typename T>
class RelaxedAtomic {
 public:
  T get() const { return value_.load(std::memory_order_relaxed); }
  void set(T value) { value_.store(value, std::memory_order_relaxed); }
  void add(T amount) { set(get() + amount); }

 private:
  std::atomic<T> value_{};
};

struct DurationHistogram {
  // The upper bound of bucket i is 4^i microseconds. The last bucket is unbounded.
  static constexpr size_t kBucketCount = 14;
  static constexpr Duration getUpperBound(size_t bucket) {
    return 1us * (int64_t{1} << 2 * bucket);
  }

  std::array<RelaxedAtomic<uint64_t>, kBucketCount> counts;
  RelaxedAtomic<int64_t> totalNanoseconds;

  void observe(Duration duration);
  uint64_t count() const;
  double totalSeconds() const { return toSeconds(totalNanoseconds.get() * 1ns); }
};

struct OperationCounters {
  DurationHistogram durations;
  RelaxedAtomic<uint64_t> bytesSent;
};

struct CommunicationTotals {
  uint64_t operations = 0;
  uint64_t bytes = 0;
  double seconds = 0;
};

// One worker's counters. The struct has no pointers and is valid when zero-filled, so it can live
// in shared memory, and the pod can serve a scrape without involving the worker.
struct Telemetry {
  std::array<std::array<OperationCounters, kOperationNames.size()>, kBackendNames.size()>
      collectives;
  std::array<RelaxedAtomic<int64_t>, kStepPhaseNames.size()> phaseNanoseconds;
  DurationHistogram recoveries;
  // The gradient bytes before and after compression.
  RelaxedAtomic<uint64_t> bytesBeforeCodec;
  RelaxedAtomic<uint64_t> bytesAfterCodec;
  RelaxedAtomic<uint64_t> steps;
  RelaxedAtomic<uint64_t> samples;
  RelaxedAtomic<float> loss;
  RelaxedAtomic<ElasticLoopState> loop;
  RelaxedAtomic<int32_t> rank;
  RelaxedAtomic<int32_t> workers;  // The world size, or 0 before the first rendezvous.

  OperationCounters& getCounters(BackendKind backend, Operation operation) {
    return collectives[std::to_underlying(backend)][std::to_underlying(operation)];
  }
  CommunicationTotals getCommunicationTotals() const;
  std::array<double, kStepPhaseNames.size()> getPhaseSeconds() const;
};

// Attributes all elapsed time to step phases, without gaps or overlap.
class PhaseTimer {
 public:
  explicit PhaseTimer(Telemetry& telemetry) : telemetry_(telemetry) {}

  // Attributes the time since phaseStartTime() to `phase`, and starts the next phase.
  void recordPhase(StepPhase phase) { addTime(phase, Clock::now() - phaseStartTime_); }
  // Attributes at most `maxDuration` to `phase`, and leaves the remainder for the next phase.
  void recordPhase(StepPhase phase, Duration maxDuration) {
    addTime(phase, std::min(maxDuration, Clock::now() - phaseStartTime_));
  }
  TimePoint phaseStartTime() const { return phaseStartTime_; }

 private:
  void addTime(StepPhase phase, Duration duration) {
    telemetry_.phaseNanoseconds[std::to_underlying(phase)].add(duration / 1ns);
    phaseStartTime_ += duration;
  }

  Telemetry& telemetry_;
  TimePoint phaseStartTime_ = Clock::now();
};

}  // namespace lockstep
