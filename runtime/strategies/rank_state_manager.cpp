#include "strategies/rank_state_manager.h"

#include <algorithm>

#include "checkpoint/checkpoint.h"

namespace lockstep {
namespace {

struct RankStateField {
  const char* name;  // It is part of the checkpoint format.
  std::vector<float> RankState::* member;
};

constexpr std::array<RankStateField, 9> kRankStateFields{{
    {"residual", &RankState::residual},
    {"warm_start", &RankState::warmStart},
    {"pending_gradient", &RankState::pendingGradient},
    {"optimizer_state", &RankState::optimizerState},
    {"local_weights", &RankState::localWeights},
    {"round_start_weights", &RankState::roundStartWeights},
    {"round_start_momentum", &RankState::roundStartMomentum},
    {"sample_counts", &RankState::sampleCounts},
    {"script_state", &RankState::taskState},
}};

// One field of one rank's state.
struct RankTensor {
  int rank;
  std::vector<float> RankState::* member;
  std::string name;
};

// Lists the tensors by rank. Their names include `rankCount`, so a checkpoint has none of them at
// another worker count.
std::vector<RankTensor> listRankTensors(int rankCount) {
  std::vector<RankTensor> tensors;
  for (int rank = 0; rank < rankCount; ++rank) {
    for (const auto& [name, member] : kRankStateFields) {
      tensors.push_back(
          {rank, member, fmt::format("{}{}-of-{}.{}", kRankTensorPrefix, rank, rankCount, name)});
    }
  }
  return tensors;
}

}  // namespace

RankTensors RankStateManager::gather(Communicator& comm, SyncStrategy& strategy,
                                     StateVersion version) {
  if (const Key key{version, comm.rank(), comm.size()}; key_ != key) {
    state_ = strategy.saveRankState();
    key_ = key;
  }
  const std::vector<RankTensor> tensors = listRankTensors(comm.size());
  std::vector<uint64_t> counts;
  counts.reserve(tensors.size());
  for (const RankTensor& tensor : tensors) counts.push_back((state_.*tensor.member).size());
  comm.allGather(std::span(counts));
  if (comm.rank() != 0) {
    for (const auto& [name, member] : kRankStateFields) {
      if (!(state_.*member).empty()) comm.send(std::span(state_.*member), 0);
    }
    return {};
  }

  const size_t totalCount = std::ranges::fold_left(counts, size_t{0}, std::plus());
  if (totalCount == 0) return {};
  const auto storage =
      std::make_shared<Mapping>(mapTemporaryFile(spillDirectory_, totalCount * sizeof(float)));
  RankTensors gathered{.storage = storage};
  std::span<float> remaining = storage->as<float>();
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (counts[i] == 0) continue;
    const std::span<float> values = remaining.first(counts[i]);
    remaining = remaining.subspan(counts[i]);
    if (tensors[i].rank == 0) {
      std::ranges::copy(state_.*tensors[i].member, values.begin());
    } else {
      comm.receive(values, tensors[i].rank);
    }
    gathered.tensors[tensors[i].name] = std::as_bytes(values);
  }
  return gathered;
}

void RankStateManager::setCheckpoint(StateVersion version, RankTensors tensors) {
  checkpointVersion_ = version;
  checkpoint_ = std::move(tensors);
}

std::optional<RankState> RankStateManager::scatter(Communicator& comm,
                                                   const Generation& generation) const {
  const bool isSource = comm.rank() == generation.sourceRank;
  const std::vector<RankTensor> tensors = listRankTensors(comm.size());
  std::vector<uint64_t> counts(tensors.size());
  if (isSource && checkpointVersion_ == generation.start) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      const auto found = checkpoint_.tensors.find(tensors[i].name);
      if (found != checkpoint_.tensors.end()) counts[i] = found->second.size() / sizeof(float);
    }
  }
  comm.broadcast(std::span(counts), generation.sourceRank);
  if (std::ranges::max(counts) == 0) return std::nullopt;

  RankState state;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const auto& [rank, member, name] = tensors[i];
    if (counts[i] == 0 || (!isSource && rank != comm.rank())) continue;
    std::vector<float> values(counts[i]);
    if (isSource) {
      const Bytes bytes = std::as_writable_bytes(std::span(values));
      std::ranges::copy(checkpoint_.tensors.at(name).first(bytes.size()), bytes.begin());
    } else {
      comm.receive(std::span(values), generation.sourceRank);
    }
    if (rank == comm.rank()) {
      state.*member = std::move(values);
    } else {
      comm.send(std::span(values), rank);
    }
  }
  return state;
}

void RankStateManager::restore(Communicator& comm, SyncStrategy& strategy,
                               const Generation& generation) {
  const Key key{generation.start, comm.rank(), comm.size()};
  if (std::optional<RankState> stored = scatter(comm, generation)) {
    state_ = std::move(*stored);
    key_ = key;
  }
  int32_t missingCount = key_ == key ? 0 : 1;
  comm.allReduce(std::span(&missingCount, 1));
  if (missingCount > 0) return clear();
  strategy.loadRankState(state_);
}

void RankStateManager::clear() {
  key_ = {};
  state_ = {};
  setCheckpoint({}, {});
}

}  // namespace lockstep
