#pragma once

#include <map>
#include <set>

#include "base/clock.h"
#include "protocol/messages.h"

namespace lockstep {

// Decides when the pods of a job with spec.command start and stop their processes. It is a pure
// state machine. All pods start together, as one attempt, and all stop if one fails or the set of
// pods changes. Once a process enters the elastic training loop (lockstep.torch.train), which
// tolerates the loss of peers, each pod starts and fails independently. When that training is
// complete, every rank must run the rest of its script; if one does not, all pods are replaced, and
// a new attempt resumes from the final checkpoint. Gang persists nothing: after a coordinator
// restart it recovers the current attempt from the pods' reports.
class Gang {
 public:
  struct Config {
    std::set<int> responsivePods;  // These pods exist and send reports.
    int desiredPodCount = 0;
    int minPodCount = 1;
    bool canStart = false;
    // These fields describe the elastic training loop.
    std::set<int> memberPods;       // The pods in the latest rendezvous (Generation).
    bool isModelPublished = false;  // Training has ended, and the final model has been saved.
  };

  void recordReport(const PodReport& report) { reports_[report.pod] = report; }
  void advance(const Config& config, TimePoint now);
  PodCommand getCommand(int pod) const;

  int64_t attempt() const { return attempt_; }
  // Returns the pod numbers of the current attempt, ordered by node rank.
  std::vector<int> getPodsByRank() const;
  bool isRunning() const { return stage_ == Stage::Running; }
  bool usesElasticLoop() const { return usesElasticLoop_; }
  bool hasSucceeded() const { return stage_ == Stage::Succeeded; }
  // Returns and clears the first failure of an attempt that has ended. No new attempt starts until
  // takeFailure() has cleared it.
  std::string takeFailure() { return std::exchange(failure_, {}); }
  // Returns true once after the pods of an attempt that failed after training have all exited.
  bool takeRetryAfterTraining() { return std::exchange(isRetryAfterTraining_, false); }
  // Returns the time since any running pod last logged a step, or nullopt if none has logged one.
  std::optional<double> getSecondsSinceStep() const;

 private:
  enum class Stage : uint8_t { Idle, Running, Stopping, ReplacingPods, Succeeded };

  bool isActive(int pod) const { return reports_.contains(pod) && !reports_.at(pod).isDraining; }
  // Returns the pod's report if the pod has started the current attempt, and otherwise null.
  const PodReport* findCurrentReport(int pod) const;
  void recoverAttempt();
  void checkStaticAttempt();
  bool isTrainingComplete(const Config& config) const;
  void assignElasticRanks();
  void checkAttemptAfterTraining(const Config& config);
  void finishStopping();
  void finishReplacingPods(const Config& config);
  void startIfReady(const Config& config, TimePoint now);

  std::map<int, PodReport> reports_;
  Stage stage_ = Stage::Idle;
  int64_t attempt_ = 0;
  std::map<int, int> ranks_;  // Maps a pod number to its node rank.
  int size_ = 0;
  std::string masterAddress_;
  int masterPort_ = 0;
  bool usesElasticLoop_ = false;
  std::set<int> succeededPods_;  // These pods have run their scripts to the end after training.
  bool isRetryAfterTraining_ = false;
  std::optional<TimePoint> minPodsReadySince_;
  std::string failure_;
};

}  // namespace lockstep
