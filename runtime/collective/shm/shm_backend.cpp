#include "collective/shm/shm_backend.h"

#include <algorithm>
#include <cstring>

#include "collective/shm/shm_group.h"

namespace lockstep {
namespace {

// Up to this size, every rank reduces the full buffer, because a second barrier would cost more
// than the redundant copies and additions.
constexpr size_t kMaxOneRoundBytes = 4096;

// Hashes a call's arguments, so that ranks detect mismatched collectives.
template <typename... Fields>
uint64_t computeOpTag(Fields... fields) {
  uint64_t digest = 0;
  ((digest = (digest + static_cast<uint64_t>(fields) + 1) * 0x9E3779B97F4A7C15), ...);
  return digest;
}

void copyElements(TypedSpan from, std::byte* to) {
  std::memcpy(to, from.data, from.bytes().size());
}

// Data is copied through ShmGroup's send buffers in cache-sized chunks, except that all-reduce
// accesses memory from registerMemory() in place. Reductions always run in rank order.
class ShmBackend final : public Backend {
 public:
  explicit ShmBackend(const RendezvousContext& context)
      : rank_(context.rank),
        size_(context.size),
        device_(context.device),
        group_(context),
        operands_(static_cast<size_t>(context.size)) {}

  void allReduce(TypedSpan data, Reduction reduction) override {
    const size_t bytes = data.bytes().size();
    const Registration* registration = bytes > kMaxOneRoundBytes ? findRegistration(data) : nullptr;
    const uint64_t opTag = computeOpTag(Operation::AllReduce, data.count, data.type, reduction);
    bytesSent_ += getAllReduceBytes(bytes, size_);
    if (registration != nullptr) return allReduceInPlace(*registration, data, reduction, opTag);
    const size_t chunk = ShmGroup::kSendBufferBytes / getElementSize(data.type);
    for (size_t begin = 0; begin < data.count; begin += chunk) {
      const TypedSpan part = data[{begin, std::min(begin + chunk, data.count)}];
      if (bytes <= kMaxOneRoundBytes) {
        allReduceInOneRound(part, reduction, opTag);
      } else {
        allReduceInTwoRounds(part, reduction, opTag);
      }
    }
  }

  void broadcast(Bytes data, int root) override {
    const uint64_t opTag = computeOpTag(Operation::Broadcast, data.size(), root);
    if (rank_ == root) bytesSent_ += data.size() * static_cast<size_t>(size_ - 1);
    for (size_t begin = 0; begin < data.size(); begin += ShmGroup::kSendBufferBytes) {
      const size_t count = std::min(ShmGroup::kSendBufferBytes, data.size() - begin);
      if (rank_ == root) std::memcpy(group_.getNextSendBuffer(), &data[begin], count);
      group_.barrier(opTag);
      if (rank_ != root) std::memcpy(&data[begin], group_.getSendBuffer(root), count);
    }
  }

  void allGather(TypedSpan data) override {
    bytesSent_ += getLocalShardBytes(data) * static_cast<size_t>(size_ - 1);
    allGatherInRounds(data, computeOpTag(Operation::AllGather, data.count, data.type));
  }

  void reduceScatter(TypedSpan data, Reduction reduction, Partition partition) override {
    bytesSent_ += data.bytes().size() - partition.getShard(data, rank_, size_).bytes().size();
    reduceScatterInRounds(data, reduction, partition,
                          computeOpTag(Operation::ReduceScatter, data.count, data.type, reduction));
  }

  void barrier() override { group_.barrier(computeOpTag(Operation::Barrier)); }

  void sendRecv(Transfer outgoing, Transfer incoming) override {
    bytesSent_ += outgoing.bytes.size();
    group_.sendRecv(outgoing, incoming);
  }

  bool supportsZeroCopy() const override { return true; }

  void registerMemory(const SharedMemory& memory) override {
    registrations_.push_back({memory.mapping().bytes(), group_.mapAll(memory)});
  }

  void allReduceZeroCopy(TypedSpan data, std::vector<GradientSegment>& segments) override {
    const Registration* registration = findRegistration(data);
    if (registration == nullptr) return Backend::allReduceZeroCopy(data, segments);
    bytesSent_ += getAllReduceBytes(data.bytes().size(), size_);
    const uint64_t opTag = computeOpTag(data.count, data.type, registration->getOffset(data));
    group_.barrier(opTag);
    if (size_ == 2) {
      segments.push_back(
          {0, registration->getSpanOnRank(0, data), registration->getSpanOnRank(1, data).data});
      return;
    }
    const TypedSpan local = data[getAlignedShard(data.count, rank_)];
    device_.reduce(Reduction::Sum, size_, getAllOperands(*registration, local), {&local, 1});
    group_.barrier(opTag);
    for (int rank = 0; rank < size_; ++rank) {
      const IndexRange range = getAlignedShard(data.count, rank);
      if (range.size() > 0)
        segments.push_back({range.begin, registration->getSpanOnRank(rank, data[range])});
    }
  }

  void releaseViews() override { group_.releaseViews(); }
  void waitForPeerRelease() override { group_.waitForPeerRelease(); }
  uint64_t bytesSent() const override { return bytesSent_; }

 private:
  struct Registration {
    Bytes localBytes;
    std::vector<std::byte*> byRank;

    ptrdiff_t getOffset(TypedSpan local) const { return local.data - localBytes.data(); }
    // Returns the same range in the memory of `rank`.
    TypedSpan getSpanOnRank(int rank, TypedSpan local) const {
      return {byRank[rank] + getOffset(local), local.count, local.type};
    }
  };

  const Registration* findRegistration(TypedSpan data) const {
    const auto found = std::ranges::find_if(registrations_, [&](const Registration& registration) {
      return std::less_equal()(registration.localBytes.data(), data.data) &&
             std::less()(data.data,
                         registration.localBytes.data() + registration.localBytes.size());
    });
    return found == registrations_.end() ? nullptr : &*found;
  }

  size_t getLocalShardBytes(TypedSpan data) const {
    return getEvenShard(data, rank_, size_).bytes().size();
  }

  // Returns a shard of an even split in which no two ranks write to the same cache line.
  IndexRange getAlignedShard(size_t count, int rank) const {
    const IndexRange groups = getEvenRange(ceilDiv(count, kAlignmentFloats), rank, size_);
    return {std::min(groups.begin * kAlignmentFloats, count),
            std::min(groups.end * kAlignmentFloats, count)};
  }

  std::span<const TypedSpan> getAllOperands(const Registration& registration, TypedSpan local) {
    for (int rank = 0; rank < size_; ++rank)
      operands_[rank] = registration.getSpanOnRank(rank, local);
    return operands_;
  }

  // Reduces `local` with the data at `getPeerOffset(peer)` in every peer's send buffer.
  template <typename Offset>
  void reduceFromSendBuffers(TypedSpan local, Reduction reduction, const Offset& getPeerOffset) {
    for (int rank = 0; rank < size_; ++rank) {
      operands_[rank] = local;
      if (rank != rank_) operands_[rank].data = group_.getSendBuffer(rank) + getPeerOffset(rank);
    }
    device_.reduce(reduction, size_, operands_, {&local, 1});
  }

  void allReduceInPlace(const Registration& registration, TypedSpan data, Reduction reduction,
                        uint64_t opTag) {
    opTag =
        computeOpTag(opTag, &registration - registrations_.data(), registration.getOffset(data));
    const auto operands = getAllOperands(registration, data[getAlignedShard(data.count, rank_)]);
    group_.barrier(opTag);
    device_.reduce(reduction, size_, operands, operands);
    group_.barrier(opTag);
  }

  void allReduceInOneRound(TypedSpan data, Reduction reduction, uint64_t opTag) {
    copyElements(data, group_.getNextSendBuffer());
    group_.barrier(opTag);
    reduceFromSendBuffers(data, reduction, [](int /*peer*/) { return 0; });
  }

  // Each rank reduces one shard, and writes the result over that shard in each peer's send buffer,
  // whose cache lines it has just read. After the second barrier, each rank copies the other shards
  // out of its own send buffer.
  void allReduceInTwoRounds(TypedSpan data, Reduction reduction, uint64_t opTag) {
    const IndexRange local = getAlignedShard(data.count, rank_);
    const std::array otherRanges{IndexRange{0, local.begin}, IndexRange{local.end, data.count}};
    const auto viewIn = [&](std::byte* sendBuffer) {
      return TypedSpan(sendBuffer, data.count, data.type);
    };
    for (const IndexRange range : otherRanges)
      copyElements(data[range], viewIn(group_.getNextSendBuffer())[range].data);
    group_.barrier(opTag);
    for (int rank = 0; rank < size_; ++rank) {
      operands_[rank] = (rank == rank_ ? data : viewIn(group_.getSendBuffer(rank)))[local];
    }
    device_.reduce(reduction, size_, operands_, operands_);
    group_.barrier(opTag);
    for (const IndexRange range : otherRanges)
      copyElements(viewIn(group_.getPreviousSendBuffer())[range], data[range].data);
  }

  void reduceScatterInRounds(TypedSpan data, Reduction reduction, Partition partition,
                             uint64_t opTag) {
    // A send buffer has one slot for each peer.
    const size_t slotBytes = ShmGroup::kSendBufferBytes / static_cast<size_t>(size_ - 1) /
                             kCacheLineBytes * kCacheLineBytes;
    const auto getSlotOffset = [&](int sender, int receiver) {
      return slotBytes * static_cast<size_t>(receiver - (receiver > sender ? 1 : 0));
    };
    forEachShardChunk(data, partition, size_, slotBytes, [&](const auto& getChunk) {
      for (int peer = 0; peer < size_; ++peer) {
        if (peer != rank_)
          copyElements(getChunk(peer), group_.getNextSendBuffer() + getSlotOffset(rank_, peer));
      }
      group_.barrier(opTag);
      reduceFromSendBuffers(getChunk(rank_), reduction,
                            [&](int peer) { return getSlotOffset(peer, rank_); });
    });
  }

  void allGatherInRounds(TypedSpan data, uint64_t opTag) {
    forEachShardChunk(data, {}, size_, ShmGroup::kSendBufferBytes, [&](const auto& getChunk) {
      copyElements(getChunk(rank_), group_.getNextSendBuffer());
      group_.barrier(opTag);
      for (int peer = 0; peer < size_; ++peer) {
        const Bytes chunk = getChunk(peer).bytes();
        if (peer != rank_) std::memcpy(chunk.data(), group_.getSendBuffer(peer), chunk.size());
      }
    });
  }

  int rank_;
  int size_;
  Device& device_;
  ShmGroup group_;
  std::vector<Registration> registrations_;
  std::vector<TypedSpan> operands_;  // One per rank; reused to avoid allocations.
  uint64_t bytesSent_ = 0;
};

}  // namespace

std::unique_ptr<Backend> connectShm(const RendezvousContext& context) {
  return std::make_unique<ShmBackend>(context);
}

}  // namespace lockstep
