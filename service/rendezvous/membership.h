#pragma once

#include <functional>
#include <map>
#include <vector>

#include "base/clock.h"
#include "protocol/messages.h"

namespace lockstep {

// The coordinator's side of the membership protocol in docs/architecture.md, as a pure state
// machine. It decides which workers form each generation (rendezvous round), whose training state
// the generation starts from, and when a draining (gracefully terminating) worker may exit. A step
// is committed once all members are known to hold the state after that step.
class Membership {
 public:
  struct Config {
    int minWorkerCount = 1;
    Duration heartbeatTimeout = 4s;
    Duration stallTimeout = 300s;
    bool isJobFinished = false;
    // If true, each worker holds only a shard of the training state. A new generation then does not
    // wait for an absent worker with a later committed step: one shard cannot restore that step.
    bool isStateSharded = false;
  };

  // Tells the controller whether a worker is unresponsive and whether it may be killed.
  struct MemberHealth {
    bool isUnresponsive = false;
    bool isSafeToKill = false;  // The worker is evicted, and killing it loses no committed step.
    // The worker has been unresponsive for longer than the stall timeout.
    bool isStallTimeoutExceeded = false;
    bool isDraining = false;  // The worker is draining, and has not been evicted.
  };

  // `last` is the latest generation that was ever stored.
  explicit Membership(Generation last) : generation_(std::move(last)) {}

  void setConfig(const Config& config) { config_ = config; }
  void setCheckpoint(StateVersion latest);
  StateVersion checkpoint() const { return checkpoint_; }
  // Prevents any later generation from starting with a newly initialized state.
  void markHadCheckpoint() { hadCheckpoint_ = true; }
  void requestReconfigure() { isReconfigureRequested_ = true; }

  // Requests are accepted only from registered workers. addWorker registers a new worker, and
  // adoptWorker registers one that was started before this Membership was constructed. Until
  // an adopted worker's first report, its heartbeat timeout is longer by `reconnectTimeout`.
  void addWorker(WorkerId worker);
  void adoptWorker(WorkerId worker, Duration reconnectTimeout);
  // Restarts the timeouts of a worker whose pod was pending until now.
  void resetStartupTimeout(WorkerId worker);
  void removeWorker(WorkerId worker) { workers_.erase(worker); }

  // Advances the timeouts; call it several times per second. Returns a log message for each worker
  // that it evicts, except for workers that have never reported.
  std::vector<std::string> tick(TimePoint now);
  HeartbeatAction handleHeartbeat(const Heartbeat& heartbeat);
  void handleJoin(const JoinRequest& join);
  // Quarantines one worker of each pair that cannot reach each other: the worker is excluded from
  // new generations for a period that doubles each time. Returns a log message for each quarantined
  // worker.
  std::vector<std::string> resolveUnreachableReports();
  // Forms the next generation if it is ready, and returns whether it did. `store` must persist the
  // generation; if it throws, nothing changes.
  bool formGeneration(const std::function<void(const Generation&)>& store);

  JoinAction getJoinAction(WorkerId worker) const;
  const Generation& generation() const { return generation_; }
  // Returns true if the last formGeneration() call found no state in any worker or checkpoint,
  // although the job has had a checkpoint.
  bool isStateLost() const { return isStateLost_; }
  // Returns true while no member has left the current generation.
  bool isIntact() const;
  // Returns true while a worker is draining and no member is still training.
  bool isDraining() const;
  // Returns whether the members of `generation` may still use the rendezvous store to connect.
  bool isRendezvousOpen(int64_t generation) const;
  std::map<WorkerId, MemberHealth> getMemberHealth() const;

 private:
  enum class Status : uint8_t { Starting, Waiting, Member, Unresponsive };

  struct MemberState {
    Status status = Status::Starting;
    Duration statusSince{};
    Duration lastReportAt{};
    MemberInfo info;
    bool hasReported = false;
    bool isDraining = false;
    int64_t minStateStep = -1;  // The worker's state is at this step or later.
    // The latest committed step that the worker may hold, whether or not it has reported the step.
    int64_t maxCommittedStep = -1;
    std::optional<Duration> reportedUnreachableAt;
    Duration quarantinedUntil{};
    Duration nextQuarantine = 10s;
  };

  struct UnreachableReport {
    WorkerId reporter;
    WorkerId unreachable;
  };

  void setStatus(MemberState& state, Status status) const;
  void promoteToMember(const MemberInfo& member);
  MemberState* recordReport(const WorkerReport& report);
  void boundPeerCommittedSteps(const MemberInfo& rejoined);
  std::optional<std::string> findUnresponsiveReason(const MemberState& state) const;
  bool hasMember() const;
  bool isEligible(const MemberState& state) const;
  bool isStepReplicatedOrCheckpointed(int64_t step) const;
  bool hasUnsavedShard(const MemberState& state) const;
  std::vector<MemberInfo> selectMembers() const;
  bool mustWriteCheckpoint(const MemberState& draining) const;
  bool mustWaitForOthers(const Generation& next) const;
  template <typename Predicate>
  bool anyWorker(const Predicate& predicate) const;

  Config config_;
  std::map<WorkerId, MemberState> workers_;
  Generation generation_;
  bool isFormedSinceRestart_ = false;
  bool isReconfigureRequested_ = false;
  std::vector<UnreachableReport> unreachableReports_;
  StateVersion checkpoint_;
  bool hadCheckpoint_ = false;
  bool isStateLost_ = false;

  // Timeouts use this clock, which advances only while the coordinator can receive requests.
  Duration uptime_{};
  std::optional<TimePoint> lastTick_;
  Duration lastIntactAt_{};
};

}  // namespace lockstep
