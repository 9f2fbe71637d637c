#include "strategies/worker.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/machine.h"
#include "strategies/roc_auc.h"

namespace lockstep {
namespace {

// Returns each rank's host index. Hosts are numbered in order of first appearance.
std::vector<int> getHostIndices(const Generation& generation) {
  std::map<std::string_view, int> indices;
  std::vector<int> hostIndices;
  hostIndices.reserve(generation.members.size());
  for (const MemberInfo& member : generation.members) {
    hostIndices.push_back(indices.try_emplace(member.hostIdentity, indices.size()).first->second);
  }
  return hostIndices;
}

// A worker that mpirun did not start continues without MPI until its pod is replaced.
BackendKind chooseBackend(const JobSpec& spec, const Generation& generation, bool hasMpi) {
  const std::string& requested = spec.sync.backend;
  if (hasMpi) return BackendKind::Mpi;
  if (spec.usesGpus() && (requested == "auto" || requested == "nccl")) return BackendKind::Nccl;
  const bool isSingleHost = std::ranges::max(getHostIndices(generation)) == 0;
  if (requested == "shm" && !isSingleHost) {
    throw InputError("spec.sync.backend: shm needs all workers on one host; use auto or gloo");
  }
  if (!isSingleHost || spec.sync.usesGloo()) return BackendKind::Gloo;
  return requested == "threads" ? BackendKind::Threads : BackendKind::Shm;
}

int chooseThreads(const JobSpec& spec, size_t macsPerSample, const Generation& generation,
                  int rank) {
  // With fewer multiply-accumulates per thread, barriers cost more time than parallelism saves.
  constexpr double kMinMacsPerThread = 8e6;
  // The split of a GEMM among threads changes its rounding.
  if (spec.training.reproducible) return 1;
  // hostIdentity is "BOOT_ID/NETWORK_NAMESPACE", and the boot ID identifies the machine.
  const auto getMachine = [](const MemberInfo& member) {
    return member.hostIdentity.substr(0, member.hostIdentity.find('/'));
  };
  const MemberInfo& self = generation.members[rank];
  const auto onMachine = std::ranges::count(generation.members, getMachine(self), getMachine);
  // On Kubernetes a host is a pod, which has its own CPU quota.
  const auto onHost =
      std::ranges::count(generation.members, self.hostIdentity, &MemberInfo::hostIdentity);
  const double macs =
      static_cast<double>(macsPerSample) * static_cast<double>(spec.training.microBatchSize);
  const auto cores = static_cast<double>(
      std::min(getUsableCoreCount() / onHost, std::thread::hardware_concurrency() / onMachine));
  return std::max(1, static_cast<int>(std::min(cores, macs / kMinMacsPerThread)));
}

// Returns the peers of `rank` in point-to-point operations, or nullopt if any rank may be a peer.
std::optional<std::vector<int>> listDirectPeers(int rank, const JobSpec& spec, int sourceRank,
                                                const std::vector<int>& receivers,
                                                size_t rankCount) {
  if (spec.isSharded() || getTraits(spec.sync.compression.method).usesAllToAll ||
      hasRankState(spec.sync)) {
    return std::nullopt;
  }
  if (receivers.size() + 1 == rankCount) return std::vector<int>();  // The state is broadcast.
  if (rank == sourceRank) return receivers;
  return std::vector<int>(std::ranges::contains(receivers, rank) ? 1 : 0, sourceRank);
}

}  // namespace

Worker::Group::Group(Worker& worker, const CommunicatorOptions& options)
    : store(worker.client_, worker.generation_.number),
      comm(store, worker.rank_, static_cast<int>(worker.generation_.members.size()), worker.device_,
           options),
      context{
          .task = worker.task_,
          .comm = comm,
          .device = worker.device_,
          .spec = worker.spec_,
          .stepsDone = worker.generation_.start.step,
          .hostIndices = getHostIndices(worker.generation_),
          .residuals = worker.residuals_,
          .telemetry = worker.telemetry_,
          .timer = worker.timer_,
          .isReconfigureRequested =
              [&worker] { return worker.heartbeatAgent_.participant()->isReconfigureRequested(); },
          .watchdog = worker.watchdog_.get()},
      driver(context) {}

Worker::Worker(const Dependencies& dependencies)
    : task_(dependencies.task),
      stateManager_(dependencies.stateManager),
      device_(dependencies.device),
      heartbeatAgent_(dependencies.heartbeatAgent),
      telemetry_(dependencies.telemetry),
      outputDirectory_(dependencies.outputDirectory),
      mpi_(dependencies.mpi),
      client_(heartbeatAgent_.workerEnv().coordinator),
      files_(stateManager_, heartbeatAgent_, outputDirectory_),
      timer_(telemetry_),
      rankStates_(outputDirectory_.path()),
      watchdog_(dependencies.onStall ? std::make_unique<StallWatchdog>(dependencies.onStall)
                                     : nullptr) {
  heartbeatAgent_.setEpochSize(task_.epoch());
}

void Worker::disarmWatchdog() {
  if (watchdog_) watchdog_->disarm();
}

void Worker::run() {
  while (true) {
    const Stage stage = heartbeatAgent_.participant()->stage();
    if (stage != Stage::Step) disarmWatchdog();
    if (stage == Stage::Exit) return;
    try {
      runStage(stage);
    } catch (const PeerLost& loss) {
      if (const auto* failure = dynamic_cast<const BackendFailed*>(&loss)) {
        handleBackendFailure(*failure);
      }
      if (!peerLostTime_) peerLostTime_ = Clock::now();
      heartbeatAgent_.participant()->abandonGeneration(
          loss.unresponsiveRank() == PeerLost::kNoRank ? std::nullopt
                                                       : std::optional(loss.unresponsiveRank()));
    }
    if (stage != Stage::Step) timer_.recordPhase(StepPhase::Wait);
  }
}

// A backend failure identifies no peer for the coordinator to exclude, so without a retry limit the
// same workers would rejoin and fail forever.
void Worker::handleBackendFailure(const BackendFailed& failure) {
  constexpr int kMaxFailures = 5;
  if (++backendFailureCount_ < kMaxFailures) return;
  group_.reset();
  if (heartbeatAgent_.participant()->version().exists() && stateManager_.isReplicated())
    writeLocalCheckpoint();
  throw InputError(
      "the communicator failed {} times in a row, most recently with: {}; set NCCL_DEBUG=WARN for "
      "details",
      kMaxFailures, failure.what());
}

void Worker::runStage(Stage stage) {
  // clang-format off
  switch (stage) {
    case Stage::Join: return join();
    case Stage::Save: return save();
    case Stage::Connect: return connect();
    case Stage::Restore: return restore();
    case Stage::SyncState: return syncState();
    case Stage::Confirm: return confirm();
    case Stage::Step: return step();
    case Stage::Finalize: return finalize();
    case Stage::Exit: return;
  }
  // clang-format on
}

void Worker::join() {
  group_.reset();
  // The next generation may have to start from the checkpoint that is being written.
  if (spec_.isSharded()) files_.waitForCheckpoint();
  WorkerReport report = heartbeatAgent_.buildFullReport(client_);
  JoinRequest request{heartbeatAgent_.participant()->makeMemberInfo(), std::move(report)};
  if (!request.member.version.exists()) request.pvcListing = outputDirectory_.getPvcListing();
  std::optional<JoinResponse> response = client_.tryCall(request, 2s);
  if (!response) return;
  task_.completeSpec(response->spec);
  abortToken_ = heartbeatAgent_.renewAbortToken();
  const auto self = heartbeatAgent_.participant();
  self->applyJoinResponse(*response, response->spec.training.totalSteps(task_.epoch().steps));
  if (response->kind != JoinAction::Train) return;
  spec_ = response->spec;
  generation_ = response->generation;
  rank_ = self->rank();
}

void Worker::writeLocalCheckpoint() {
  files_.waitForCheckpoint();
  const StateVersion version = heartbeatAgent_.participant()->version();
  files_.beginCheckpoint(version, stateManager_.takeSnapshot(nullptr));
  files_.waitForCheckpoint();
}

void Worker::save() {
  if (!stateManager_.isReplicated()) return heartbeatAgent_.participant()->discardState();
  // A checkpoint that is already being written may be of the current step. If it is older, the
  // coordinator requests another save.
  if (!files_.waitForCheckpoint()) writeLocalCheckpoint();
  heartbeatAgent_.participant()->advance();
}

void Worker::connect() {
  const Duration heartbeatTimeout = fromSeconds(spec_.sync.heartbeatTimeoutSeconds);
  // A user's script (spec.command) sets its own thread count.
  if (!spec_.isCommand()) {
    device_.setThreadCount(chooseThreads(spec_, task_.macsPerSample(), generation_, rank_));
  }
  CommunicatorOptions options{
      .backend = chooseBackend(spec_, generation_, mpi_ != nullptr),
      .address = heartbeatAgent_.workerEnv().address,
      .connectTimeout = heartbeatTimeout,
      .stallTimeout = fromSeconds(spec_.sync.stallTimeoutSeconds),
      .linkTimeout = heartbeatTimeout,
      .stop = abortToken_,
      .telemetry = &telemetry_,
      .activeCallCount = watchdog_ ? &watchdog_->activeCallCount() : nullptr,
      .mpi = mpi_};
  if (options.backend == BackendKind::Gloo) {
    options.directPeers = listDirectPeers(rank_, spec_, generation_.sourceRank,
                                          heartbeatAgent_.participant()->getReceiverRanks(),
                                          generation_.members.size());
  }
  group_ = std::make_unique<Group>(*this, options);
  telemetry_.rank.set(rank_);
  telemetry_.workers.set(group_->comm.size());
  heartbeatAgent_.participant()->advance();
}

void Worker::restore() {
  const bool isFresh = generation_.source == StateSource::Fresh;
  RankTensors rankTensors;
  const Snapshot state = isFresh ? stateManager_.createInitialState()
                                 : files_.readCheckpoint(generation_.start, rankTensors);
  if (state == nullptr) return heartbeatAgent_.participant()->abandonGeneration();
  stateManager_.loadSnapshot(state);
  if (hasRankState(spec_.sync))
    rankStates_.setCheckpoint(generation_.start, std::move(rankTensors));
  heartbeatAgent_.participant()->advance();
  if (isFresh) files_.beginCheckpoint(generation_.start, state);
}

void Worker::syncState() {
  Communicator& comm = group_->comm;
  const StateTransfer transfer = [&] {
    const auto self = heartbeatAgent_.participant();
    return StateTransfer{generation_.sourceRank, self->getReceiverRanks(),
                         self->mustPreserveState(), group_->context.getShardSpec()};
  }();
  std::vector<StepRecord> precedingSteps = heartbeatAgent_.participant()->getPrecedingSteps();
  std::pair last{heartbeatAgent_.participant()->lastStep(), precedingSteps.size()};
  transfer.transfer(comm, asWritableBytes(last));
  if (spec_.sync.isLocalSgd()) {
    precedingSteps.resize(last.second);
    transfer.transfer(comm, std::as_writable_bytes(std::span(precedingSteps)));
  }

  if (!stateManager_.syncState(comm, transfer)) {
    // The state transfer failed. The next generation starts from an older state, or else from a
    // checkpoint.
    const auto self = heartbeatAgent_.participant();
    return transfer.hasReceiver(rank_) ? self->abandonGeneration() : self->discardState();
  }
  heartbeatAgent_.participant()->onStateSynced(last.first, std::move(precedingSteps));
  task_.resume(spec_, [&comm](std::span<double> statistics) {
    comm.allReduce(statistics, Reduction::Sum, Stream::Compute);
  });
  if (hasRankState(spec_.sync)) rankStates_.restore(comm, group_->driver.strategy(), generation_);
  if (generation_.isForCheckpoint()) checkpoint();
}

void Worker::confirm() {
  group_->comm.barrier();
  if (peerLostTime_) telemetry_.recoveries.observe(Clock::now() - *peerLostTime_);
  peerLostTime_.reset();
  heartbeatAgent_.participant()->advance();
}

void Worker::step() {
  try {
    runStep();
  } catch (const InputError&) {
    // The job is about to fail, and its step log must include every step that completed.
    heartbeatAgent_.participant()->commitLastStep();
    throw;
  }
}

void Worker::runStep() {
  StepDriver& driver = group_->driver;
  const Duration interval = fromSeconds(spec_.checkpoint.everySeconds);
  const bool isDue = rank_ == 0 && files_.isCheckpointDue(timer_.phaseStartTime(), interval);
  const StepRequests requests{
      .reconfigure = heartbeatAgent_.participant()->isReconfigureRequested(),
      .checkpoint = isDue && isCheckpointCollective()};
  try {
    const StepDriver::Outcome outcome = driver.step(requests);
    recordOutcome(outcome);
    if (!isCheckpointCollective()) {
      if (!isDue) return;
      while (const auto next = driver.drain()) recordOutcome(*next);
      checkpoint();
    } else if (outcome.agreed.checkpoint || outcome.agreed.reconfigure) {
      // A reconfiguration needs a checkpoint, because a leaving rank may hold state that no
      // other rank has.
      checkpoint();
    }
  } catch (const PeerLost&) {
    // Record the steps that completed before the failure, so that the step number that this worker
    // reports matches the weights on its device.
    while (const auto outcome = driver.recoverCompletedStep()) recordOutcome(*outcome);
    if (!driver.strategy().isStateValidAfterFailure())
      heartbeatAgent_.participant()->discardState();
    throw;
  }
}

void Worker::recordOutcome(const StepDriver::Outcome& outcome) {
  backendFailureCount_ = 0;
  rankStates_.clear();
  heartbeatAgent_.participant()->onStepsCompleted(outcome.steps, outcome.agreed.reconfigure);
}

Snapshot Worker::checkpoint() {
  disarmWatchdog();  // The previous write may be waiting for the coordinator.
  if (rank_ != 0 && !isCheckpointCollective()) return nullptr;
  files_.waitForCheckpoint();
  const StateVersion version = heartbeatAgent_.participant()->version();
  RankTensors rankTensors;
  if (hasRankState(spec_.sync)) {
    rankTensors = rankStates_.gather(group_->comm, group_->driver.strategy(), version);
  }
  if (rank_ != 0 && stateManager_.isReplicated()) return nullptr;
  const Snapshot state = stateManager_.takeSnapshot(&group_->comm);
  if (rank_ == 0) files_.beginCheckpoint(version, state, std::move(rankTensors));
  return state;
}

void Worker::finalize() {
  task_.verifyInputs();
  group_->comm.barrier();  // Rank 0 writes the model only if verifyInputs() passed on all ranks.
  const StateVersion version = heartbeatAgent_.participant()->version();
  const Snapshot state = checkpoint();
  const int64_t totalSteps = group_->context.getTotalSteps();
  // The user may have lowered totalSteps, and the workers may have passed that step before they
  // received the new spec.
  const bool isPastEnd = !spec_.isCommand() && version.step > totalSteps;
  const std::optional<ValidationMetrics> validation = isPastEnd ? std::nullopt : validate();
  // A rank that rejoins ends the generation, so all ranks wait until rank 0 has gathered the state.
  if (isCheckpointCollective()) group_->comm.barrier();
  if (rank_ == 0 && isPastEnd) {
    files_.waitForCheckpoint();
    throw InputError(
        "spec.training: the job has reached step {0}, so it cannot end at step {1}; its checkpoint "
        "is saved, so set steps to at least {0} to finish it",
        version.step, totalSteps);
  }
  if (rank_ == 0) files_.writeModel(version, state, validation);
  heartbeatAgent_.participant()->advance();
}

std::optional<ValidationMetrics> Worker::validate() {
  const size_t samples = task_.validationSampleCount();
  if (samples == 0) return std::nullopt;
  Communicator& comm = group_->comm;
  const Evaluation local = group_->driver.strategy().validate();
  timer_.recordPhase(StepPhase::Compute);
  std::array sums{local.loss, local.accuracy};
  comm.allReduce(std::span(sums));
  ValidationMetrics validation{.samples = samples};
  if (std::isfinite(sums[0])) validation.loss = sums[0] / static_cast<double>(samples);
  if (task_.hasAccuracy()) validation.accuracy = sums[1] / static_cast<double>(samples);
  if (!task_.isBinaryClassifier()) return validation;
  const auto allGatherValues = [&](const std::vector<float>& localValues) {
    std::vector<float> all(samples);
    std::ranges::copy(localValues, all.data() + local.first);
    comm.allReduce(std::span(all));
    return all;
  };
  const std::vector<float> scores = allGatherValues(local.scores);
  validation.auc = computeRocAuc(scores, allGatherValues(local.labels));
  return validation;
}

}  // namespace lockstep
