#pragma once

#include <cmath>

#include "ops/arguments.h"
#include "ops/portable/shapes.h"

// Embeddings, and the softmax of blockwise attention.
namespace lockstep::kernels {

struct EmbeddingForward {
  static constexpr const char* kName = "embeddingForward";

  TensorView tokens;  // I32, with a row per sequence.
  const float* tokenEmbedding;
  const float* positionEmbedding;
  TensorView output;  // Has a row per token.

  constexpr size_t rows() const { return output.rows; }
  constexpr size_t columns() const { return output.columns; }
  constexpr DType dtype() const { return output.dtype; }
  constexpr bool isAligned() const { return columns() % kMaxLaneCount == 0; }
  size_t byteCount() const { return output.size() * sizeof(float) + output.byteCount(); }

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    const auto id = static_cast<size_t>(tokens.getRow<int32_t>(0)[row]);
    const float* token = tokenEmbedding + id * columns();
    const float* position = positionEmbedding + row % tokens.columns * columns();
    group.forEach(0, columns(), [&](auto lanes) {
      lanes.transform(
          output.getRow<T>(row), [](float a, float b) { return a + b; }, token, position);
    });
  }
};

// Returns `sum` plus the rows that getRow(i) selects for each i in [begin, end), added in order.
template <typename Lanes, typename Sum, typename GetRow>
LOCKSTEP_DEVICE Sum addRows(Lanes lanes, Sum sum, size_t begin, size_t end, const GetRow& getRow) {
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
  for (size_t i = begin; i < end; ++i) {
    sum = lanes.map([](float a, float b) { return a + b; }, sum, getRow(i));
  }
  return sum;
}

// `input` is the gradient of each token's embedding. This kernel splits the sorted tokens into
// segments of kSegmentLength, and sums `input` over each segment whose ids are all equal, so that a
// frequent id does not serialize TokenEmbeddingBackward.
struct TokenSegmentSums : InputShape {
  static constexpr const char* kName = "tokenSegmentSums";
  static constexpr size_t kSegmentLength = 64;

  SortedTokens tokens;
  float* segmentSums;  // [rows(), columns()].

  constexpr size_t rows() const { return input.rows / kSegmentLength; }
  // Excludes the reads of `input`, which TokenEmbeddingBackward::byteCount already counts.
  size_t byteCount() const { return 2 * rows() * columns() * sizeof(float); }

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    const size_t begin = row * kSegmentLength;
    const size_t end = begin + kSegmentLength;
    if (tokens.ids[begin] != tokens.ids[end - 1]) return;
    const auto getToken = [&](size_t i) {
      return input.getRow<T>(static_cast<size_t>(tokens.indices[i]));
    };
    group.forEachVector(columns(), [&](auto lanes) {
      lanes.store(segmentSums + row * columns(),
                  addRows(lanes, lanes.broadcast(0.0F), begin, end, getToken));
    });
  }
};

// Adds `input`, the gradient of each token's embedding, to the table's gradient. The first
// occurrence of an id in the sorted list sums all its occurrences in a fixed order, so the result
// is deterministic without atomic additions.
struct TokenEmbeddingBackward : InputShape {
  static constexpr const char* kName = "tokenEmbeddingBackward";

  SortedTokens tokens;
  TensorView gradTable;
  const float* segmentSums = nullptr;  // The result of TokenSegmentSums, if that has run.

  size_t byteCount() const {
    return input.byteCount() + 2 * std::min(input.size(), gradTable.size()) * sizeof(float);
  }

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    constexpr size_t kLength = TokenSegmentSums::kSegmentLength;
    const int32_t id = tokens.ids[row];
    if (row > 0 && tokens.ids[row - 1] == id) return;
    size_t end = row + 1;
    while (end + kLength <= rows() && tokens.ids[end + kLength - 1] == id) end += kLength;
    while (end < rows() && tokens.ids[end] == id) ++end;

    const size_t firstSegment = ceilDiv(row, kLength);
    const size_t endSegment = end / kLength;
    const bool usesSegments = segmentSums != nullptr && firstSegment < endSegment;
    const auto getToken = [&](size_t i) {
      return input.getRow<T>(static_cast<size_t>(tokens.indices[i]));
    };
    const auto getSegment = [&](size_t i) { return segmentSums + i * columns(); };
    auto* gradient = gradTable.getRow<float>(static_cast<size_t>(id));
    group.forEachVector(columns(), [&](auto lanes) {
      auto sum = addRows(lanes, lanes.load(gradient), row,
                         usesSegments ? firstSegment * kLength : end, getToken);
      if (usesSegments) {
        sum = addRows(lanes, sum, firstSegment, endSegment, getSegment);
        sum = addRows(lanes, sum, endSegment * kLength, end, getToken);
      }
      lanes.store(gradient, sum);
    });
  }
};

// `input` holds fp32 attention scores: matrices of the last `queryCount` tokens of a prefix of the
// sequence (rows) against all tokens of that prefix (columns). They become probabilities in place.
struct CausalSoftmax : InputShape {
  static constexpr const char* kName = "causalSoftmax";

  size_t queryCount;

  size_t byteCount() const { return 2 * input.byteCount(); }

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    auto* scores = input.getRow<float>(row);
    // Each pass includes the masked columns, because full vectors are faster than a remainder loop.
    const auto lastKey = static_cast<uint32_t>(columns() - queryCount + row % queryCount);
    // Adding 0 or -infinity vectorizes on the CPU, whereas a conditional that returns `score` does
    // not. If the sum is NaN, group.max ignores it.
    const auto mask = [&](float score, uint32_t key) {
      return score + (key <= lastKey ? 0 : -INFINITY);
    };
    const float largest =
        group.max(columns(), [&](auto lanes) { return lanes.map(mask, scores, ElementIndex{}); });
    const auto exponentiate = [&](float score, uint32_t key) {
      const float value = Group::exp(score - largest);
      return key <= lastKey ? value : 0;
    };
    const float total = group.sum(columns(), [&](auto lanes) {
      return lanes.transform(scores, exponentiate, scores, ElementIndex{});
    });
    const auto normalize = [scale = 1 / total](float value) { return value * scale; };
    group.forEach(0, columns(), [&](auto lanes) { lanes.transform(scores, normalize, scores); });
  }
};

// `input` holds fp32 probabilities. `gradient` holds their gradient, and is overwritten with the
// gradient of the scores.
struct SoftmaxBackward : InputShape {
  static constexpr const char* kName = "softmaxBackward";

  TensorView gradient;

  size_t byteCount() const { return 3 * input.byteCount(); }

  template <typename T, typename Group>
  LOCKSTEP_DEVICE void run(const Group& group, size_t row) const {
    const float* probabilities = input.getRow<float>(row);
    auto* values = gradient.getRow<float>(row);
    const float mean = group.sum(columns(), [&](auto lanes) {
      return lanes.map([](float p, float dp) { return p * dp; }, probabilities, values);
    });
    group.forEach(0, columns(), [&](auto lanes) {
      lanes.transform(
          values, [mean](float p, float dp) { return p * (dp - mean); }, probabilities, values);
    });
  }
};

}  // namespace lockstep::kernels
