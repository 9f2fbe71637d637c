#include "collective/gloo/gloo_backend.h"

#include <array>
#include <bit>

#include "collective/gloo/gloo_mesh.h"

namespace lockstep {
namespace {

// Up to this size, all-reduce uses recursive doubling, as latency matters more than bandwidth.
constexpr size_t kMaxDoublingBytes = size_t{32} << 10;

class GlooBackend final : public Backend {
 public:
  explicit GlooBackend(const RendezvousContext& context)
      : rank_(context.rank), size_(context.size), device_(context.device), mesh_(context) {}

  void allReduce(TypedSpan data, Reduction reduction) override {
    // Between two ranks, recursive doubling sends no more bytes than the ring.
    if (size_ == 2 || data.bytes().size() <= kMaxDoublingBytes)
      return allReduceByDoubling(data, reduction);
    reduceScatter(data, reduction, {});
    allGather(data);
  }

  // Binomial-tree broadcast.
  void broadcast(Bytes data, int root) override {
    const int treeIndex = getRingNeighbor(rank_, -root, size_);
    for (int distance = 1; distance < size_; distance *= 2) {
      if (treeIndex < distance && treeIndex + distance < size_) {
        mesh_.sendRecv({data, getNeighbor(distance)}, {});
      } else if (treeIndex >= distance && treeIndex < 2 * distance) {
        mesh_.sendRecv({}, {data, getNeighbor(-distance)});
      }
    }
  }

  // Ring all-gather.
  void allGather(TypedSpan data) override {
    for (int hop = 0; hop < size_ - 1; ++hop) {
      mesh_.sendRecv({getNeighborShard(data, -hop).bytes(), getNeighbor(1)},
                     {getNeighborShard(data, -hop - 1).bytes(), getNeighbor(-1)});
    }
  }

  // Ring reduce-scatter, in which each shard's last hop is to the rank that owns it.
  void reduceScatter(TypedSpan data, Reduction reduction, Partition partition) override {
    if (!partition.isFullBuffer(data)) return reduceToOwners(data, reduction, partition);
    for (int hop = 0; hop < size_ - 1; ++hop) {
      sendRecvAndReduce({getNeighborShard(data, -hop - 1).bytes(), getNeighbor(1)},
                        getNeighborShard(data, -hop - 2), getNeighbor(-1), reduction,
                        /*isLast=*/hop == size_ - 2);
    }
  }

  void barrier() override {
    uint8_t token = 0;
    allReduceByDoubling(std::span(&token, 1), Reduction::Max);
  }

  void sendRecv(Transfer outgoing, Transfer incoming) override {
    mesh_.sendRecv(outgoing, incoming);
  }

  uint64_t bytesSent() const override { return mesh_.bytesSent(); }

 private:
  int getNeighbor(int distance) const { return getRingNeighbor(rank_, distance, size_); }

  TypedSpan getNeighborShard(TypedSpan data, int distance) const {
    return getEvenShard(data, getNeighbor(distance), size_);
  }

  // Reduces the message from `peer` into `data`, chunk by chunk as it arrives. `isLast` marks the
  // final hop, in which Reduction::Average divides by the rank count.
  void sendRecvAndReduce(Transfer outgoing, TypedSpan data, int peer, Reduction reduction,
                         bool isLast) {
    mesh_.sendRecv(outgoing, {data.bytes(), peer}, [&](size_t offset, Bytes chunk) {
      const TypedSpan remote(chunk.data(), chunk.size() / getElementSize(data.type), data.type);
      const TypedSpan local(data.data + offset, remote.count, data.type);
      // The lower rank's operand is first, so that both ranks of an exchange get the same bits.
      const std::array operands{rank_ < peer ? local : remote, rank_ < peer ? remote : local};
      device_.reduce(reduction, isLast ? size_ : 1, operands, {&local, 1});
    });
  }

  // With unequal shards, the ring in reduceScatter() would leave most links idle. This function
  // pipelines chunks along the same path, so each element is reduced in the same order.
  void reduceToOwners(TypedSpan data, Reduction reduction, Partition partition) {
    constexpr size_t kChunkBytes = size_t{64} << 10;
    for (int owner = 0; owner < size_; ++owner) {
      forEachChunk(partition.getShard(data, owner, size_), kChunkBytes, [&](TypedSpan chunk) {
        if (getNeighbor(-1) != owner) {
          sendRecvAndReduce({}, chunk, getNeighbor(-1), reduction, /*isLast=*/rank_ == owner);
        }
        if (rank_ != owner) mesh_.sendRecv({chunk.bytes(), getNeighbor(1)}, {});
      });
    }
  }

  // Recursive doubling needs a power-of-two rank count, `doublingRanks`. Each higher rank sends its
  // data to rank_ - doublingRanks, and receives the result from that rank.
  void allReduceByDoubling(TypedSpan data, Reduction reduction) {
    const auto doublingRanks = static_cast<int>(std::bit_floor(static_cast<unsigned>(size_)));
    if (rank_ >= doublingRanks) {
      mesh_.sendRecv({data.bytes(), rank_ - doublingRanks}, {});
      mesh_.sendRecv({}, {data.bytes(), rank_ - doublingRanks});
      return;
    }
    const bool hasExtraRank = rank_ + doublingRanks < size_;
    if (hasExtraRank)
      sendRecvAndReduce({}, data, rank_ + doublingRanks, reduction, /*isLast=*/false);
    for (int bit = 1; bit < doublingRanks; bit *= 2) {
      sendRecvAndReduce({data.bytes(), rank_ ^ bit}, data, rank_ ^ bit, reduction,
                        /*isLast=*/2 * bit == doublingRanks);
    }
    if (hasExtraRank) mesh_.sendRecv({data.bytes(), rank_ + doublingRanks}, {});
  }

  int rank_;
  int size_;
  Device& device_;
  GlooMesh mesh_;
};

}  // namespace

std::unique_ptr<Backend> connectGloo(const RendezvousContext& context) {
  return std::make_unique<GlooBackend>(context);
}

}  // namespace lockstep
