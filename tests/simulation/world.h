#pragma once

#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <stdexcept>

#include <fmt/core.h>

#include "controller/controller.h"

// A deterministic simulation of one job. It runs the production CoordinatorCore (with Membership,
// Gang and the rendezvous store), controller, checkpoint publishing and Participant. The classes
// here replace only the clocks, the network, the disk, the collectives and the user's processes.
//
// A generation is one rendezvous round, with a fixed set of workers. A worker writes a file to a
// staging directory, and the coordinator publishes it by renaming it. See docs/architecture.md.

namespace lockstep::simulation {

constexpr Duration kTick = 100ms;
constexpr Duration kHeartbeatTimeout = 2s;
constexpr Duration kStallTimeout = 12s;

struct InvariantViolation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool condition, const char* invariant) {
  if (!condition) throw InvariantViolation(invariant);
}

// Represents weights and optimizer state. As with floating-point rounding, `bits` depends on which
// generation computed each step.
struct TrainingState {
  int64_t step = -1;  // A partially written state also has -1.
  uint64_t bits = 0;

  bool operator==(const TrainingState&) const = default;
};

// Holds everything that survives a restart of the coordinator.
struct Disk {
  struct File {
    TrainingState state;
    bool isCorrupt = false;
  };

  // Lists the completely written files.
  FileListing listFiles() const;
  void applyFileOps(const FileOps& operations);
  StateVersion getLatestCheckpoint() const;
  // Returns the path, relative to the output directory, of the staged file `name`.
  static std::string getStagedPath(const std::string& name);

  Generation generation;
  ControllerState controllerState;
  std::set<int> pods;
  StepRecord lastLoggedStep;
  std::map<std::string, File> files;
  bool hasModel = false;
  bool hadCheckpoint = false;
};

// The process group of one generation. A round is one collective, and members are at most one round
// apart.
struct SimulatedProcessGroup {
  struct Member {
    int enteredRoundCount = 0;
    std::array<TrainingState, 2> contributions;  // Indexed by round % 2.
    StepRecord lastStep;
    bool hasDisconnected = false;
  };

  std::vector<WorkerId> ids;
  std::vector<Member> members;
  // The first round in which a member voted to end this generation and form a new one.
  int reconfigureRound = std::numeric_limits<int>::max();
};

// One launch of all ranks of a job that sets spec.command.
struct Attempt {
  int size = 0;
  std::map<int, int> podByRank;
  std::set<int> runningRanks;
  int remainingTicks = 0;  // The work advances only while all ranks are running.
  int succeededCount = 0;
};

// Holds the coordinator's start count and the attempt number. Gang persists nothing, so a restarted
// coordinator may reuse the number of an attempt that no responsive pod has started.
using AttemptId = std::pair<int, int64_t>;

class SimulatedCoordinator;
class SimulatedPod;

class World {
 public:
  World(uint64_t seed, bool isTracing);
  ~World();

  // Injects faults for a while, and then requires the job to finish without further faults. Throws
  // InvariantViolation.
  void run();

  bool sampleBernoulli(double probability) {
    return static_cast<double>(rng_()) < probability * 0x1p64;
  }
  // Returns a random integer in [0, bound).
  int sampleInt(int bound) { return static_cast<int>(rng_() % static_cast<uint64_t>(bound)); }
  // Schedules `deliver`, unless the message is lost. `deliver` returns false to be retried later.
  void sendMessage(std::function<bool()> deliver);
  bool isPartitioned(int pod, int otherPod) const;
  void checkStateVersion(StateVersion version, const TrainingState& state);
  void startPod(int number);
  template <typename... Args>
  void trace(fmt::format_string<Args...> format, Args&&... args) const {
    if (!isTracing_) return;
    fmt::print("{:6.1f} s  {}\n", toSeconds(now.time_since_epoch()),
               fmt::format(format, std::forward<Args>(args)...));
  }

  TimePoint now;
  JobSpec spec;
  Duration stepDuration{};
  int maxStartupTicks = 8;
  Disk disk;
  std::unique_ptr<SimulatedCoordinator> coordinator;  // Null while the coordinator is down.
  int coordinatorStartCount = 0;
  std::vector<std::unique_ptr<SimulatedPod>> pods;  // The index is the pod number.
  std::map<int64_t, SimulatedProcessGroup> groups;
  std::map<AttemptId, Attempt> attempts;

  // A step is committed once any worker has completed the collective that follows it.
  int64_t maxCommittedStep = 0;
  int64_t maxCommittedStepSinceRollback = 0;
  bool mayHaveLostState = false;  // True after a fault that permits a rollback to a checkpoint.
  bool hasCorruptedCheckpoint = false;
  bool hasFailedAllocation = false;
  // `lockstep serve` has received SIGTERM in a host shutdown, which ends once all pods have exited.
  bool isServiceShuttingDown = false;

 private:
  void tick();
  void injectFault();
  void stopCoordinator(Duration downtime);
  void advanceHostShutdown();
  void stopFaults();
  void checkResult() const;
  Duration sampleFaultDuration();

  bool isTracing_;
  std::mt19937_64 rng_;
  std::vector<int> faultKinds_;
  double lossRate_ = 0;
  double delayRate_ = 0;
  TimePoint coordinatorDownUntil_;
  bool isHostShuttingDown_ = false;
  std::multimap<TimePoint, std::function<bool()>> inFlight_;
  std::map<std::pair<int, int>, TimePoint> partitionedUntil_;
  std::map<StateVersion, TrainingState> stateByVersion_;
};

}  // namespace lockstep::simulation
