// Each rank all-gathers its values of largest magnitude, in bf16.

#include <algorithm>
#include <cmath>

#include "base/bfloat16.h"
#include "reducer/codec.h"

namespace lockstep {
namespace {

class TopKCodec final : public Codec {
 public:
  TopKCodec(Communicator& comm, double ratio) : comm_(comm), ratio_(ratio) {}

  void allReduce(std::span<const CodecTensor> tensors, uint64_t /*round*/) override {
    size_t entriesPerRank = 0;
    forEachBlock(tensors, [&](std::span<float> values, float*) {
      entriesPerRank += getSelectedCount(values);
    });
    message_.resize(entriesPerRank * static_cast<size_t>(comm_.size()));

    Entry* next = &message_[entriesPerRank * static_cast<size_t>(comm_.rank())];
    forEachBlock(tensors, [&](std::span<float> values, float* residual) {
      for (const Entry entry : selectTopK(values)) {
        residual[entry.index] -= fromBFloat16Bits(entry.value);
        *next++ = entry;
      }
      std::ranges::fill(values, 0);
    });
    comm_.allGather(asTypedSpan(std::as_writable_bytes(std::span(message_))));

    for (next = message_.data(); next != message_.data() + message_.size();) {
      forEachBlock(tensors, [&](std::span<float> values, float*) {
        for (const Entry* end = next + getSelectedCount(values); next != end; ++next) {
          values[next->index] += fromBFloat16Bits(next->value);
        }
      });
    }
  }

 private:
  // A tensor is processed in blocks, so that an index fits 16 bits.
  static constexpr size_t kBlockSize = 65536;
  struct Entry {
    uint16_t index;
    uint16_t value;
  };

  template <typename Visit>
  static void forEachBlock(std::span<const CodecTensor> tensors, const Visit& visit) {
    for (const CodecTensor& tensor : tensors) {
      const size_t count = tensor.values.size();
      for (size_t offset = 0; offset < count; offset += kBlockSize) {
        visit(tensor.values.subspan(offset, std::min(kBlockSize, count - offset)),
              tensor.residual + offset);
      }
    }
  }

  size_t getSelectedCount(std::span<float> values) const {
    return static_cast<size_t>(std::ceil(ratio_ * static_cast<double>(values.size())));
  }

  // Selects by magnitude after rounding to bf16. A tie goes to the lower index.
  LOCKSTEP_VECTORIZED std::span<const Entry> selectTopK(std::span<float> values) {
    constexpr uint16_t kMagnitudeMask = 0x7FFF;
    const std::span<uint16_t> rounded = std::span(rounded_).first(values.size());
    for (size_t i = 0; i < values.size(); ++i) rounded[i] = toBFloat16Bits(values[i]);
    const auto countAbove = [rounded](int16_t bound) {
      // A 16-bit counter doubles the SIMD width. The last value is counted separately, so that a
      // full block of 65,536 values cannot overflow the counter.
      uint16_t notAboveCount = 0;
      for (const uint16_t bits : rounded.first(rounded.size() - 1)) {
        notAboveCount += static_cast<int16_t>(bits & kMagnitudeMask) <= bound ? 1 : 0;
      }
      return rounded.size() - notAboveCount - ((rounded.back() & kMagnitudeMask) <= bound ? 1 : 0);
    };

    const size_t selectedCount = getSelectedCount(values);
    int16_t threshold = 0;
    for (int16_t bit = 0x4000; bit > 0; bit /= 2) {
      const auto higher = static_cast<int16_t>(threshold + bit);
      if (countAbove(static_cast<int16_t>(higher - 1)) >= selectedCount) threshold = higher;
    }
    size_t ties = selectedCount - countAbove(threshold);
    size_t count = 0;
    for (size_t i = 0; i < rounded.size(); ++i) {
      const int magnitude = rounded[i] & kMagnitudeMask;
      selected_[count] = {static_cast<uint16_t>(i), rounded[i]};
      count += magnitude > threshold ? 1 : 0;
      if (magnitude == threshold && ties > 0) [[unlikely]] {
        --ties;
        ++count;
      }
    }
    return std::span(selected_).first(count);
  }

  Communicator& comm_;
  double ratio_;
  std::array<uint16_t, kBlockSize> rounded_{};
  std::array<Entry, kBlockSize> selected_{};
  std::vector<Entry> message_;
};

}  // namespace

std::unique_ptr<Codec> makeTopKCodec(Communicator& comm, double ratio) {
  return std::make_unique<TopKCodec>(comm, ratio);
}

}  // namespace lockstep
