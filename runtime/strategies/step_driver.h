#pragma once

#include <map>

#include "collective/stream_profiler.h"
#include "elastic/participant.h"
#include "strategies/load_balancer.h"
#include "strategies/sync_strategy.h"

namespace lockstep {

// If any rank makes one of these requests, all ranks agree on it after the same step. A request is
// sent as a vote: a field of StepHeader that is all-reduced together with the gradient.
struct StepRequests {
  bool reconfigure = false;  // Stop stepping, so that the workers can rendezvous again.
  bool checkpoint = false;
};

// Runs the steps of one generation (a fixed set of workers) with any SyncStrategy. On a GPU it
// launches a step while earlier ones are in flight, and replays steps as CUDA graphs. It also acts
// on the votes in each StepHeader, and recovers the steps that completed before a failure. Its
// methods throw PeerLost, and Diverged once a value is not finite.
class StepDriver {
 public:
  struct Outcome {
    std::span<const StepResult> steps;  // A round of local SGD has several.
    StepRequests agreed;                // If either request is set, no step is in flight.
  };

  // A collective call on context.comm. `context` must outlive the driver.
  explicit StepDriver(const StepContext& context);
  // Aborts the communicator if a step is in flight.
  ~StepDriver();

  Outcome step(StepRequests localRequests);
  // Waits for the oldest step in flight, if there is one, without launching another.
  std::optional<Outcome> drain();
  // After PeerLost, returns the next step that completed despite the failure. Once it returns
  // nullopt, the training state is that of the last returned step, provided that
  // strategy().isStateValidAfterFailure() is true.
  std::optional<Outcome> recoverCompletedStep();

  SyncStrategy& strategy() { return *strategy_; }

 private:
  using ProfileEntries = std::vector<StreamProfiler::Entry>;

  // The resources of one step in flight. The slots are reused round-robin.
  struct Slot {
    size_t localSampleCount = 0;
    std::unique_ptr<Event> completed;  // Null on the CPU.
    ProfileEntries profile;
  };

  struct CapturedStep {
    std::unique_ptr<Graph> graph;  // Null until a second step has the same slot and graph key.
    ProfileEntries profile;
  };

  size_t getSlotIndex(int64_t stepsDone) const;
  Outcome runLocalRound(StepRequests localRequests);
  void launchUpTo(int64_t stepLimit, StepRequests localRequests);
  void launch(StepRequests localRequests);
  bool isCapturable() const;
  void enqueueOrReplay(size_t slotIndex);
  ProfileEntries enqueueStep(size_t slotIndex);
  void abortAndWait();
  CompletedStep waitAndCollect();
  std::optional<CompletedStep> collect();
  void checkFinite(const ReduceResult& result, size_t slotIndex) const;
  Outcome commit(const CompletedStep& step);
  StepResult makeStepResult(const CompletedStep& step) const;

  const StepContext& context_;
  Communicator& comm_;
  Accelerator* gpu_;  // Null on the CPU.
  std::unique_ptr<SyncStrategy> strategy_;
  LoadBalancer balancer_;
  std::vector<Slot> slots_;
  PinnedArray<uint32_t> isCorrupt_;                                  // By slot.
  std::map<std::pair<size_t, size_t>, CapturedStep> capturedSteps_;  // By slot and graph key.
  std::vector<StepResult> results_;

  // The following members are numbers of steps since the start of training. A vote takes effect
  // after the last step that any rank can have launched before it read the vote, so that all ranks
  // act on it after the same step.
  int64_t launchedCount_;
  int64_t collectedCount_;
  std::optional<int64_t> reconfigureStep_;
  std::optional<int64_t> checkpointStep_;
  std::optional<int64_t> rebalanceStep_;
  bool isLaunching_ = false;  // Stays true if launch() throws, so that the destructor aborts.
};

}  // namespace lockstep
