// PowerSGD (Vogels, Karimireddy and Jaggi, 2019) approximates a matrix M by P Q^T, with one step of
// power iteration from the previous round's Q. P and Q are stored column by column.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/counter_rng.h"
#include "reducer/codec.h"

namespace lockstep {
namespace {

// Uses 32 partial sums, so that the loop vectorizes with a fixed order of summation.
LOCKSTEP_VECTORIZED float dot(const float* a, const float* b, size_t count) {
  std::array<float, 32> partialSums{};
  size_t offset = 0;
  for (; offset + partialSums.size() <= count; offset += partialSums.size()) {
    for (size_t i = 0; i < partialSums.size(); ++i) partialSums[i] += a[offset + i] * b[offset + i];
  }
  for (size_t i = 0; offset + i < count; ++i) partialSums[i] += a[offset + i] * b[offset + i];
  for (size_t half = partialSums.size() / 2; half > 0; half /= 2) {
    for (size_t i = 0; i < half; ++i) partialSums[i] += partialSums[half + i];
  }
  return partialSums.front();
}

LOCKSTEP_VECTORIZED void addScaled(float* __restrict to, float scale, const float* from,
                                   size_t count) {
  for (size_t i = 0; i < count; ++i) to[i] += scale * from[i];
}

// Applies Gram-Schmidt. A vector that depends linearly on the earlier ones becomes zero.
void orthonormalize(float* vectors, size_t count, size_t length) {
  const auto exactDot = [length](const float* a, const float* b) {
    return std::inner_product(a, a + length, b, 0.0, std::plus(),
                              [](double x, double y) { return x * y; });
  };
  for (float* vector = vectors; vector != vectors + count * length; vector += length) {
    const double squaredNormBefore = exactDot(vector, vector);
    for (const float* other = vectors; other != vector; other += length) {
      addScaled(vector, static_cast<float>(-exactDot(vector, other)), other, length);
    }
    const double squaredNormAfter = exactDot(vector, vector);
    const double scale =
        squaredNormAfter <= 1e-8 * squaredNormBefore ? 0 : 1 / std::sqrt(squaredNormAfter);
    for (size_t i = 0; i < length; ++i) vector[i] = static_cast<float>(vector[i] * scale);
  }
}

class PowerSgdCodec final : public Codec {
 public:
  PowerSgdCodec(Communicator& comm, size_t matrixRank) : comm_(comm), matrixRank_(matrixRank) {}

  bool canCompress(const GradientTensor& tensor) const override {
    return 2 * matrixRank_ * (tensor.rows + tensor.columns()) <= tensor.range.size();
  }

  size_t getWarmStartSize(const GradientTensor& tensor) const override {
    return matrixRank_ * tensor.columns();
  }

  void allReduce(std::span<const CodecTensor> tensors, uint64_t /*round*/) override {
    p_.clear();
    q_.clear();
    for (const CodecTensor& tensor : tensors) {
      p_.resize(p_.size() + matrixRank_ * tensor.rows);
      q_.resize(q_.size() + matrixRank_ * tensor.columns());
    }

    forEachMatrix(tensors, [&](const CodecTensor& m, float* p, float* /*q*/) {
      const float* previous = getInitialQ(m);
      forEachRowAndVector(m, [&](size_t row, size_t k, size_t width) {
        p[k * m.rows + row] = dot(&m.values[row * width], previous + k * width, width);
      });
    });
    comm_.allReduce(std::span(p_));

    forEachMatrix(tensors, [&](const CodecTensor& m, float* p, float* q) {
      orthonormalize(p, matrixRank_, m.rows);
      forEachRowAndVector(m, [&](size_t row, size_t k, size_t width) {
        addScaled(q + k * width, p[k * m.rows + row], &m.values[row * width], width);
      });
      // Subtract P Q^T from the residual with this rank's Q, not the all-reduced Q. Otherwise the
      // ranks' residuals would diverge, and would cancel in the sum only while no rank leaves.
      forEachRowAndVector(m, [&](size_t row, size_t k, size_t width) {
        addScaled(m.residual + row * width, -p[k * m.rows + row], q + k * width, width);
      });
    });
    comm_.allReduce(std::span(q_));

    forEachMatrix(tensors, [&](const CodecTensor& m, const float* p, const float* q) {
      forEachRowAndVector(m, [&](size_t row, size_t k, size_t width) {
        float* sum = &m.values[row * width];
        if (k == 0) std::fill_n(sum, width, 0);
        addScaled(sum, p[k * m.rows + row], q + k * width, width);
      });
      std::copy_n(q, matrixRank_ * m.columns(), m.warmStart.begin());
    });
  }

 private:
  template <typename Visit>
  void forEachMatrix(std::span<const CodecTensor> tensors, const Visit& visit) {
    size_t p = 0;
    size_t q = 0;
    for (const CodecTensor& tensor : tensors) {
      visit(tensor, &p_[p], &q_[q]);
      p += matrixRank_ * tensor.rows;
      q += matrixRank_ * tensor.columns();
    }
  }

  template <typename Visit>
  void forEachRowAndVector(const CodecTensor& m, const Visit& visit) const {
    const size_t width = m.columns();
    for (size_t row = 0; row < m.rows; ++row) {
      for (size_t k = 0; k < matrixRank_; ++k) visit(row, k, width);
    }
  }

  // Returns the previous round's Q. A zero column would stay zero under power iteration, so it is
  // reinitialized at random.
  const float* getInitialQ(const CodecTensor& m) const {
    const size_t width = m.columns();
    const std::span<float> q = m.warmStart;
    for (size_t k = 0; k < matrixRank_; ++k) {
      if (dot(&q[k * width], &q[k * width], width) > 0) continue;
      for (size_t i = k * width; i < (k + 1) * width; ++i) {
        q[i] = static_cast<float>(getRandomBits(hashCombine(0, width), static_cast<uint32_t>(i))) *
                   0x1p-31F -
               1;
      }
    }
    return q.data();
  }

  Communicator& comm_;
  size_t matrixRank_;
  std::vector<float> p_;
  std::vector<float> q_;
};

}  // namespace

std::unique_ptr<Codec> makePowerSgdCodec(Communicator& comm, size_t matrixRank) {
  return std::make_unique<PowerSgdCodec>(comm, matrixRank);
}

}  // namespace lockstep
