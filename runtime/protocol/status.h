#pragma once

#include <optional>
#include <string>
#include <vector>

#include "protocol/messages.h"

// The job status, as docs/output.md describes it. encode() and decode() convert it to and from
// JSON.

namespace lockstep {

enum class Phase : uint8_t { Pending, Running, Suspended, Succeeded, Failed };

struct Condition {
  std::string type;
  std::string reason;
  std::string message;
  std::string status = "True";
  std::string lastTransitionTime;
};

struct CommunicationStats {
  uint64_t operations = 0;
  uint64_t bytes = 0;
  double averageMs = 0;
  double compressionRatio = 1;
};

// The seconds that a worker has spent in each phase of its steps.
struct TimeBreakdown {
  double data = 0;
  double compute = 0;
  double wait = 0;
  double update = 0;

  double busy() const { return data + compute + update; }
  double total() const { return busy() + wait; }
};

struct WorkerStatus {
  int rank = 0;
  int pod = 0;
  std::string host;
  int pid = 0;
  std::string metricsUrl;
  uint64_t samples = 0;
  TimeBreakdown seconds;
  CommunicationStats communication;
};

struct JobStatus {
  Phase phase = Phase::Pending;
  // Only true conditions are listed. The first one explains the phase.
  std::vector<Condition> conditions;
  int64_t observedGeneration = 0;  // The revision of the spec that this status reflects.
  int replicas = 0;
  int restarts = 0;
  int64_t step = 0;
  int64_t totalSteps = 0;
  std::optional<double> loss;
  double samplesPerSecond = 0;
  std::optional<double> secondsLeft;
  int64_t generation = 0;  // The rendezvous round; unrelated to observedGeneration.
  std::optional<ValidationMetrics> validation;
  CommunicationStats communication;
  std::vector<WorkerStatus> workers;
  std::optional<int> straggler;  // The rank of the straggler, if there is one.

  // Returns true if no pod is running and none will start unless the spec changes.
  bool isStopped() const { return phase != Phase::Pending && phase != Phase::Running; }
};

}  // namespace lockstep
