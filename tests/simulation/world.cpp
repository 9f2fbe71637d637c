#include "simulation/world.h"

#include <algorithm>

#include "simulation/simulated_command_pod.h"
#include "simulation/simulated_worker.h"

namespace lockstep::simulation {
namespace {

enum Fault : uint8_t {
  Kill,
  Terminate,
  TerminateAll,
  Freeze,
  PartitionPeers,
  PartitionFromCoordinator,
  Resize,
  ToggleSuspend,
  KillCoordinator,
  FreezeCoordinator,
  CorruptCheckpoint,
  ShutDownHost,
  FailAllocation,
};
constexpr std::array kFaultNames{"kill",
                                 "terminate",
                                 "terminate all",
                                 "freeze",
                                 "partition from a peer",
                                 "partition from the coordinator",
                                 "resize",
                                 "toggle suspend",
                                 "kill the coordinator",
                                 "freeze the coordinator",
                                 "corrupt a checkpoint",
                                 "shut down the host",
                                 "fail an allocation"};

}  // namespace

World::World(uint64_t seed, bool isTracing) : isTracing_(isTracing), rng_(seed) {
  if (seed % 5 == 4) spec.command = {"script"};
  spec.replicas = 1 + sampleInt(4);
  spec.minReplicas = sampleBernoulli(0.8) ? 1 : 1 + sampleInt(spec.replicas);
  spec.workersPerPod = 1;
  spec.backoffLimit = 1'000'000;
  spec.training.steps = 5 + sampleInt(80);
  // Slow steps and slow pod starts widen the time windows in which a stale worker can rejoin.
  if (sampleBernoulli(0.5)) {
    stepDuration = kTick * sampleInt(30);
    spec.training.steps = 3 + sampleInt(12);
  }
  if (sampleBernoulli(0.3)) maxStartupTicks = 80;
  spec.training.logEvery = 1;
  spec.sync.heartbeatTimeoutSeconds = toSeconds(kHeartbeatTimeout);
  spec.sync.stallTimeoutSeconds = toSeconds(kStallTimeout);
  spec.checkpoint.keep = 2;
  // Each seed enables a subset of the fault kinds (swarm testing), which reaches corner cases that
  // a mix of all kinds would rarely produce.
  for (int kind = 0; kind < ShutDownHost; ++kind) {
    if (sampleBernoulli(0.45)) faultKinds_.push_back(kind);
  }
  // These two restart all pods, which hides the effects of other faults, so few seeds have them.
  if (seed % 7 == 5) faultKinds_.push_back(ShutDownHost);
  if (seed % 11 == 10) faultKinds_.push_back(FailAllocation);
  lossRate_ = sampleBernoulli(0.5) ? 0 : 0.03 * sampleInt(8);
  delayRate_ = sampleBernoulli(0.5) ? 0 : 0.03 * sampleInt(8);
}

World::~World() = default;

void World::sendMessage(std::function<bool()> deliver) {
  if (sampleBernoulli(lossRate_)) return;
  inFlight_.emplace(now + (sampleBernoulli(delayRate_) ? kTick * sampleInt(40) : 0s),
                    std::move(deliver));
}

bool World::isPartitioned(int pod, int otherPod) const {
  const auto found = partitionedUntil_.find(std::minmax(pod, otherPod));
  return found != partitionedUntil_.end() && now < found->second;
}

void World::checkStateVersion(StateVersion version, const TrainingState& state) {
  require(state.step == version.step, "a state is complete and has the step of its version");
  require(stateByVersion_.try_emplace(version, state).first->second == state,
          "states with equal versions are bitwise identical");
}

void World::startPod(int number) {
  if (spec.isCommand()) {
    pods.push_back(std::make_unique<SimulatedCommandPod>(*this, number));
  } else {
    pods.push_back(std::make_unique<SimulatedWorker>(*this, number));
  }
  disk.pods.insert(number);
}

// The duration ranges from one tick to more than the stall timeout.
Duration World::sampleFaultDuration() {
  return kTick * (1 + sampleInt(sampleBernoulli(0.8) ? 50 : 160));
}

void World::injectFault() {
  if (faultKinds_.empty() || disk.pods.empty()) {
    spec.suspend = spec.suspend && sampleBernoulli(0.5);
    return;
  }
  const auto samplePod = [&] {
    return *std::next(disk.pods.begin(), sampleInt(static_cast<int>(disk.pods.size())));
  };
  SimulatedPod& target = *pods[samplePod()];
  const int kind = faultKinds_[sampleInt(static_cast<int>(faultKinds_.size()))];
  trace("fault: {} (pod {})", kFaultNames[kind], target.id.pod);
  switch (kind) {
    case Kill:
      target.kill();
      mayHaveLostState = true;
      break;
    case Terminate:
      target.terminate();
      break;
    case TerminateAll:
      for (const int pod : disk.pods) pods[pod]->terminate();
      break;
    case Freeze:
      target.frozenUntil = now + sampleFaultDuration();
      break;
    case PartitionPeers:
      partitionedUntil_[std::minmax<int>({target.id.pod, samplePod()})] =
          sampleBernoulli(0.2) ? TimePoint::max() : now + sampleFaultDuration();
      break;
    case PartitionFromCoordinator:
      target.disconnectedUntil = now + sampleFaultDuration();
      break;
    case Resize:
      spec.replicas = spec.minReplicas + sampleInt(4);
      break;
    case ToggleSuspend:
      spec.suspend = !spec.suspend;
      break;
    case KillCoordinator:
      stopCoordinator(sampleFaultDuration() / 2);
      break;
    case ShutDownHost:
      isHostShuttingDown_ = true;
      break;
    case FailAllocation:
      // The worker exits only after the coordinator has received its report.
      if (spec.isCommand() || !coordinator || target.exit) break;
      coordinator->handleFatalError(
          {.cause = "a worker ran out of memory", .code = ErrorCode::ResourceExhausted});
      target.exit = ExitStatus{.code = kFatalErrorExitStatus};
      hasFailedAllocation = true;
      mayHaveLostState = true;
      break;
    case FreezeCoordinator:
      if (coordinator) coordinator->frozenUntil = now + sampleFaultDuration();
      break;
    default:  // CorruptCheckpoint
      if (const StateVersion latest = disk.getLatestCheckpoint(); latest.exists()) {
        disk.files.at(getCheckpointPath(latest)).isCorrupt = true;
        hasCorruptedCheckpoint = true;
        mayHaveLostState = true;
      }
  }
}

void World::stopCoordinator(Duration downtime) {
  coordinator.reset();
  coordinatorDownUntil_ = now + downtime;
  // Workers exit once the final model is in the output directory. If the controller has not stored
  // the job's success yet, the next coordinator resumes from a checkpoint.
  mayHaveLostState = mayHaveLostState || disk.hasModel;
}

// `lockstep serve`, which hosts the coordinator, and the pods get SIGTERM in a random order.
void World::advanceHostShutdown() {
  for (const int pod : disk.pods) {
    if (sampleBernoulli(0.2)) pods[pod]->terminate();
  }
  const auto hasExited = [&](int pod) { return pods[pod]->exit.has_value(); };
  if (!isServiceShuttingDown) {
    isServiceShuttingDown = sampleBernoulli(0.2);
    // The service may exit before its pods, whose workers then start `lockstep serve --drain`.
    if (isServiceShuttingDown && sampleBernoulli(0.5)) stopCoordinator(kTick * sampleInt(20));
  } else if (std::ranges::all_of(disk.pods, hasExited)) {
    trace("the host reboots");
    isHostShuttingDown_ = false;
    isServiceShuttingDown = false;
    stopCoordinator(sampleFaultDuration());
  }
}

void World::tick() {
  now += kTick;
  if (isHostShuttingDown_) advanceHostShutdown();
  if (!coordinator && now >= coordinatorDownUntil_) {
    ++coordinatorStartCount;
    coordinator = std::make_unique<SimulatedCoordinator>(*this);
  }
  if (coordinator && now >= coordinator->frozenUntil) coordinator->reconcileOnce();
  for (const int number : disk.pods) {
    SimulatedPod& pod = *pods[number];
    if (!pod.exit && now >= pod.frozenUntil) pod.tick();
  }
  while (!inFlight_.empty() && inFlight_.begin()->first <= now) {
    auto message = inFlight_.extract(inFlight_.begin());
    if (message.mapped()()) continue;
    message.key() = now + 5 * kTick;
    inFlight_.insert(std::move(message));
  }
}

// Some partitions between peers are permanent, and the job must finish despite them.
void World::stopFaults() {
  lossRate_ = 0;
  delayRate_ = 0;
  spec.suspend = false;
  if (!partitionedUntil_.empty()) spec.minReplicas = 1;
}

void World::checkResult() const {
  if (disk.controllerState.outcome == Phase::Failed) {
    return require(disk.controllerState.failureReason == "DataLoss",
                   "a job fails only if its state is lost");
  }
  if (!spec.isCommand()) {
    return require(disk.lastLoggedStep.step == spec.training.steps,
                   "the step log reaches the last step");
  }
  const auto hasSucceeded = [](const auto& entry) {
    return entry.second.succeededCount == entry.second.size;
  };
  require(std::ranges::any_of(attempts, hasSucceeded),
          "a command job succeeds only if all ranks of one attempt succeed");
}

void World::run() {
  const double faultRate = 0.02 * (1 + sampleInt(10));
  for (int ticks = 50 + sampleInt(250); ticks > 0 && !disk.hasModel; --ticks) {
    tick();
    if (sampleBernoulli(faultRate)) injectFault();
  }
  stopFaults();
  const TimePoint deadline = now + 10min;
  while (!disk.controllerState.hasOutcome() || !disk.pods.empty()) {
    require(now < deadline, "the job finishes after the faults stop");
    tick();
  }
  checkResult();
}

}  // namespace lockstep::simulation
