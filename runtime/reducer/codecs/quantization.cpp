// The bf16 and int8 codecs. After an all-to-all of quantized values, each rank sums one shard in
// fp32, and all-gathers the quantized sum. So a value is quantized twice at any rank count.

#include <algorithm>
#include <cmath>

#include "base/bfloat16.h"
#include "reducer/codec.h"

namespace lockstep {
namespace {

constexpr size_t kBlockValues = 256;

struct Bf16Block {
  std::array<uint16_t, kBlockValues> bits;

  void encode(std::span<const float> values) {
    std::ranges::transform(values, bits.begin(), toBFloat16Bits);
  }
  float operator[](size_t i) const { return fromBFloat16Bits(bits[i]); }
};

struct Int8Block {
  float scale;
  std::array<int8_t, kBlockValues> quantized;

  void encode(std::span<const float> values) {
    // The bit patterns of non-negative floats have the same order as their values. NaN is the
    // greatest, so it propagates to `scale`.
    int32_t maxMagnitude = 0;
    for (const float value : values) {
      maxMagnitude = std::max(maxMagnitude, std::bit_cast<int32_t>(std::fabs(value)));
    }
    scale = std::bit_cast<float>(maxMagnitude) / 127;
    if (!std::isnormal(scale)) return quantized.fill(0);
    std::ranges::transform(values, quantized.begin(), [step = scale](float value) {
      return static_cast<int8_t>(static_cast<int32_t>(std::nearbyint(value / step)));
    });
  }
  float operator[](size_t i) const { return scale * static_cast<float>(quantized[i]); }
};

template <typename Block>
class QuantizingCodec final : public Codec {
 public:
  explicit QuantizingCodec(Communicator& comm) : comm_(comm) {}

  void allReduce(std::span<const CodecTensor> tensors, uint64_t /*round*/) override {
    splitIntoBlocks(tensors);
    const size_t blocksPerRank = message_.size() / static_cast<size_t>(comm_.size());
    const auto getOwnedBlocks = [&](int rank) {
      const auto getEnd = [&](int owners) {
        return std::min(blocksPerRank * owners, blocks_.size());
      };
      return IndexRange{getEnd(rank), getEnd(rank + 1)};
    };
    reduceAtOwners(getOwnedBlocks);
    encode(getOwnedBlocks(comm_.rank()));
    comm_.allGather(asTypedSpan(std::as_writable_bytes(std::span(message_))));
    decode(message_.data(), {0, blocks_.size()}, WriteMode::Overwrite);
  }

  // A block that crosses a shard boundary is sent to the ranks on both sides of the boundary.
  void reduceScatter(std::span<const CodecTensor> tensors, std::span<float> buffer) override {
    splitIntoBlocks(tensors);
    const float* first = buffer.data();
    reduceAtOwners([&](int rank) {
      const IndexRange local = getEvenRange(buffer.size(), rank, comm_.size());
      const auto countWhile = [&](const auto& predicate) {
        return static_cast<size_t>(std::ranges::partition_point(blocks_, predicate) -
                                   blocks_.begin());
      };
      return IndexRange{countWhile([&](auto block) {
                          return block.data() + block.size() <= first + local.begin;
                        }),
                        countWhile([&](auto block) { return block.data() < first + local.end; })};
    });
  }

 private:
  void splitIntoBlocks(std::span<const CodecTensor> tensors) {
    blocks_.clear();
    for (const CodecTensor& tensor : tensors) {
      for (size_t offset = 0; offset < tensor.values.size(); offset += kBlockValues) {
        blocks_.push_back(
            tensor.values.subspan(offset, std::min(kBlockValues, tensor.values.size() - offset)));
      }
    }
    message_.resize(roundUp(blocks_.size(), static_cast<size_t>(comm_.size())));
  }

  void reduceAtOwners(const std::function<IndexRange(int)>& getOwnedBlocks) {
    const auto asBytes = [](Block* first, size_t count) {
      return asTypedSpan(std::as_writable_bytes(std::span(first, count)));
    };
    const IndexRange local = getOwnedBlocks(comm_.rank());
    encode({0, blocks_.size()});
    decode(message_.data() + local.begin, local, WriteMode::Overwrite);
    receiveBuffer_.resize(local.size());
    for (int distance = 1; distance < comm_.size(); ++distance) {
      const int to = getRingNeighbor(comm_.rank(), distance, comm_.size());
      comm_.exchange(asBytes(message_.data() + getOwnedBlocks(to).begin, getOwnedBlocks(to).size()),
                     to, asBytes(receiveBuffer_.data(), local.size()),
                     getRingNeighbor(comm_.rank(), -distance, comm_.size()));
      decode(receiveBuffer_.data(), local, WriteMode::Accumulate);
    }
  }

  LOCKSTEP_VECTORIZED [[gnu::flatten]] void encode(IndexRange range) {
    for (size_t i = range.begin; i < range.end; ++i) message_[i].encode(blocks_[i]);
  }

  LOCKSTEP_VECTORIZED void decode(const Block* from, IndexRange range, WriteMode mode) const {
    for (const std::span<float> to : std::span(blocks_).subspan(range.begin, range.size())) {
      const Block block = *from++;
      for (size_t i = 0; i < to.size(); ++i)
        to[i] = block[i] + (mode == WriteMode::Accumulate ? to[i] : 0);
    }
  }

  Communicator& comm_;
  std::vector<std::span<float>> blocks_;
  std::vector<Block> message_;
  std::vector<Block> receiveBuffer_;
};

}  // namespace

std::unique_ptr<Codec> makeBf16Codec(Communicator& comm) {
  return std::make_unique<QuantizingCodec<Bf16Block>>(comm);
}

std::unique_ptr<Codec> makeInt8Codec(Communicator& comm) {
  return std::make_unique<QuantizingCodec<Int8Block>>(comm);
}

}  // namespace lockstep
