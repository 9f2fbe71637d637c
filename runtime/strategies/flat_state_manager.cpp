#include "strategies/flat_state_manager.h"

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "device/host_staging_buffer.h"
#include "strategies/reshard_plan.h"

namespace lockstep {
namespace {

// Every rank holds the full state.
class ReplicatedStateManager : public StateManager {
 public:
  ReplicatedStateManager(FlatState& state, Device& device)
      : state_(state), device_(device), stateDescriptors_(state.stateDescriptors()) {}

  Snapshot createInitialState() override {
    const Snapshot snapshot = allocateSnapshot();
    state_.initializeState(snapshot->as<float>());
    return snapshot;
  }

  Snapshot readCheckpoint(const Path& file, int64_t step) override {
    const Snapshot snapshot = allocateSnapshot();
    lockstep::readCheckpoint(file, step, stateDescriptors_, snapshot->as<float>());
    return snapshot;
  }

  void writeCheckpoint(const Path& file, int64_t step, const Snapshot& snapshot,
                       const TensorBytes& rankTensors) const override {
    lockstep::writeCheckpoint(file, step, stateDescriptors_, snapshot->as<float>(), rankTensors);
  }

  std::string writeModel(const Path& file, const Snapshot& snapshot) override {
    auto [metadata, configuration] = state_.describeModel();
    metadata["format"] = "pt";
    writeSafetensors(file, state_.modelDescriptors(), snapshot->as<float>(), metadata);
    return configuration;
  }

  void loadSnapshot(Snapshot snapshot) override {
    device_.copyToDevice(snapshot->bytes(), state_.allocateShard({}).data());
  }

  bool syncState(Communicator& comm, const StateTransfer& transfer) override {
    const Bytes local = std::as_writable_bytes(state_.allocateShard({}));
    if (transfer.receivers.empty()) return true;
    const bool isReceiver = transfer.hasReceiver(comm.rank());
    const bool isSource = comm.rank() == transfer.sourceRank;
    const bool mustKeepOldState = isReceiver && transfer.mustKeepStateOnFailure;
    if (comm.isStreamOrdered()) {
      transferOnDevice(comm, transfer, local, mustKeepOldState);
    } else if (device_.accelerator() == nullptr ? mustKeepOldState : isReceiver || isSource) {
      const Snapshot snapshot = isSource ? takeSnapshot(nullptr) : allocateSnapshot();
      transfer.transfer(comm, snapshot->bytes());
      if (isReceiver) loadSnapshot(snapshot);
    } else {
      transfer.transfer(comm, local);
    }
    return true;
  }

  Snapshot takeSnapshot(Communicator* /*comm*/) override {
    const Snapshot snapshot = allocateSnapshot();
    device_.copyToHost(state_.allocateShard({}).data(), snapshot->bytes());
    return snapshot;
  }

 protected:
  size_t getFullBytes() const { return state_.getShardRanges({}).back().range.end * sizeof(float); }
  virtual Snapshot allocateSnapshot() const {
    return std::make_shared<Mapping>(Mapping::anonymous(getFullBytes()));
  }

  // The margin is for NCCL, which allocates buffers when it first connects to a peer.
  bool fitsOnGpu(size_t bytes) const {
    constexpr size_t kMarginBytes = size_t{1} << 30;
    return bytes + kMarginBytes <= device_.accelerator()->getFreeBytes();
  }

  FlatState& state() const { return state_; }
  Device& device() const { return device_; }

 private:
  // A receiver that must keep its old state on a failure receives into a second buffer. If the GPU
  // has no memory for one, it receives in place, with a backup on the host.
  void transferOnDevice(Communicator& comm, const StateTransfer& transfer, Bytes local,
                        bool mustKeepOldState) {
    std::optional<DeviceArray<std::byte>> receiveBuffer;
    if (mustKeepOldState && fitsOnGpu(local.size())) receiveBuffer.emplace(device_, local.size());
    const Snapshot backup = mustKeepOldState && !receiveBuffer ? takeSnapshot(nullptr) : nullptr;
    try {
      transfer.transfer(comm, receiveBuffer ? receiveBuffer->span() : local, Stream::Compute);
      comm.barrier();  // Throws if the transfer was aborted on any rank.
    } catch (const PeerLost&) {
      comm.abortAndWait();
      if (backup) loadSnapshot(backup);
      throw;
    }
    if (receiveBuffer) copyOnDevice(device_, receiveBuffer->span(), local.data());
  }

  FlatState& state_;
  Device& device_;
  std::vector<TensorDescriptor> stateDescriptors_;
};

// Each rank holds one shard of the state.
class ShardedStateManager final : public ReplicatedStateManager {
 public:
  ShardedStateManager(FlatState& state, Device& device, Path spillDirectory)
      : ReplicatedStateManager(state, device), spillDirectory_(std::move(spillDirectory)) {}

  void loadSnapshot(Snapshot snapshot) override {
    restored_ = std::move(snapshot);
    shard_ = {};
  }

  bool syncState(Communicator& comm, const StateTransfer& transfer) override {
    const bool hasState = !transfer.hasReceiver(comm.rank());
    const ShardMap current = allGatherShards(comm, hasState ? std::optional(shard_) : std::nullopt);
    const ShardMap target = allGatherShards(comm, transfer.targetShard);
    const std::optional<ReshardPlan> plan = ReshardPlan::create(current, target);
    if (!plan) return false;

    const size_t floatCount = countFloats(target[comm.rank()]);
    if (canReshardOnDevice(comm, floatCount)) {
      const DeviceArray<float> next(device(), floatCount);
      plan->execute(comm, hasState ? state().allocateShard(shard_) : std::span<float>(),
                    next.span(), &device());
      comm.barrier();  // Throws if a transfer was aborted on any rank.
      shard_ = transfer.targetShard;
      copyOnDevice(device(), std::as_bytes(next.span()), state().allocateShard(shard_).data());
      return true;
    }
    HostStagingBuffer staging(device());
    const Mapping next = Mapping::anonymous(floatCount * sizeof(float));
    plan->execute(comm, hasState ? getHostState(staging) : std::span<float>(), next.as<float>());
    restored_.reset();
    shard_ = transfer.targetShard;
    device().copyToDevice(next.bytes(), state().allocateShard(shard_).data());
    return true;
  }

  bool isReplicated() const override { return shard_ == ShardSpec(); }

  Snapshot takeSnapshot(Communicator* comm) override {
    if (isReplicated()) {
      return restored_ ? restored_ : ReplicatedStateManager::takeSnapshot(nullptr);
    }
    ShardMap target(static_cast<size_t>(comm->size()));
    target.front() = state().getShardRanges({});
    const Snapshot snapshot = comm->rank() == 0 ? allocateSnapshot() : nullptr;
    HostStagingBuffer staging(device());
    ReshardPlan::create(allGatherShards(*comm, shard_), target)
        ->execute(*comm, getHostState(staging),
                  snapshot ? snapshot->as<float>() : std::span<float>());
    return snapshot;
  }

 private:
  Snapshot allocateSnapshot() const override {
    return std::make_shared<Mapping>(mapTemporaryFile(spillDirectory_, getFullBytes()));
  }

  // A collective call. Returns false if any rank lacks GPU memory, or has its state in host memory
  // (`restored_`).
  bool canReshardOnDevice(Communicator& comm, size_t floatCount) const {
    if (!comm.isStreamOrdered()) return false;
    // The new shard is briefly allocated twice, as the receive buffer and as the state, and freeing
    // the old shard may release much less memory than that.
    int32_t hostFallbackRankCount = restored_ || !fitsOnGpu(2 * floatCount * sizeof(float)) ? 1 : 0;
    comm.allReduce(std::span(&hostFallbackRankCount, 1));
    return hostFallbackRankCount == 0;
  }

  std::span<float> getHostState(HostStagingBuffer& staging) const {
    return restored_ ? restored_->as<float>() : staging.copyToHost(state().allocateShard(shard_));
  }

  ShardMap allGatherShards(Communicator& comm, std::optional<ShardSpec> local) const {
    constexpr ShardSpec kNoShard{.stages = 0};
    std::vector<ShardSpec> shards(static_cast<size_t>(comm.size()), local.value_or(kNoShard));
    comm.allGather(asTypedSpan(std::as_writable_bytes(std::span(shards))));
    ShardMap map;
    for (const ShardSpec shard : shards) {
      map.push_back(shard == kNoShard ? std::vector<ShardRange>() : state().getShardRanges(shard));
    }
    return map;
  }

  static size_t countFloats(const std::vector<ShardRange>& ranges) {
    return ranges.empty() ? 0 : ranges.back().offset + ranges.back().range.size();
  }

  Path spillDirectory_;
  ShardSpec shard_;
  Snapshot restored_;  // This rank's state from loadSnapshot() until syncState().
};

}  // namespace

void StateTransfer::transfer(Communicator& comm, Bytes bytes, OptionalStream stream) const {
  const TypedSpan data = asTypedSpan(bytes);
  if (std::ssize(receivers) == comm.size() - 1) {
    comm.broadcast(data, sourceRank, stream);
  } else if (hasReceiver(comm.rank())) {
    comm.receive(data, sourceRank, stream);
  } else if (comm.rank() == sourceRank) {
    for (const int receiver : receivers) comm.send(data, receiver, stream);
  }
}

std::unique_ptr<StateManager> makeFlatStateManager(FlatState& state, Device& device,
                                                   const std::optional<Path>& spillDirectory) {
  if (spillDirectory) return std::make_unique<ShardedStateManager>(state, device, *spillDirectory);
  return std::make_unique<ReplicatedStateManager>(state, device);
}

}  // namespace lockstep
