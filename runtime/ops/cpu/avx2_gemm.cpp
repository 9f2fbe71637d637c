// A tile of the result stays in registers, the rows of `a` that it needs in the L1 cache, and a
// packed block of `b` in the L2 cache.

#include "ops/cpu/avx2_gemm.h"

#include <immintrin.h>

#include <cstring>

#include "ops/cpu/transpose.h"

namespace lockstep {
namespace {

constexpr size_t kVectorFloats = 8;
constexpr size_t kCacheLineFloats = kCacheLineBytes / sizeof(float);
// A tile occupies 12 of the 16 vector registers.
constexpr size_t kTileRows = 6;
constexpr size_t kTileColumns = 2 * kVectorFloats;
constexpr size_t kMaxBlockK = 320;
constexpr size_t kPackedBFloats = size_t{48} * 1024;
constexpr size_t kMaxPackedARows = 192 * kTileRows;

// Splits `count` evenly into the fewest blocks of at most `limit`, and returns the block size,
// which is a multiple of `alignment`.
size_t getBlockSize(size_t count, size_t limit, size_t alignment) {
  return roundUp(ceilDiv(count, ceilDiv(count, limit / alignment * alignment)), alignment);
}

// Returns the maximum block size along the k dimension. If `b` has few columns, `a` is streamed
// from memory, and longer contiguous reads of `a` make hardware prefetching more effective.
size_t getMaxBlockK(IndexedMatrix a, size_t width) {
  const std::span<const size_t> offsets = a.columnOffsets;
  if (offsets.back() - offsets.front() != offsets.size() - 1) return kMaxBlockK;
  return std::max(kMaxBlockK, kPackedBFloats / roundUp(width, 2 * kTileColumns));
}

// Returns the epilogue for the block `range` of the k dimension, whose length is `lengthK`. Blocks
// after the first accumulate, and only the last applies the bias, the ReLU and the ReLU mask.
GemmEpilogue getPartialEpilogue(GemmEpilogue epilogue, IndexRange range, size_t lengthK) {
  if (range.begin > 0) epilogue.mode = WriteMode::Accumulate;
  return range.end == lengthK ? epilogue : GemmEpilogue{epilogue.mode, epilogue.scale};
}

// Returns true if reading `a` in place would miss the cache. If `a` is transposed, consecutive
// elements along k are in different cache lines. Otherwise, rows that are a multiple of 2 KiB apart
// cause conflict misses.
bool shouldPackA(GemmOperand a, size_t resultColumns) {
  constexpr size_t kMaxUnpackedFloats = 2048;
  if (a.isTransposed) return a.tensor.rows * a.tensor.stride > kMaxUnpackedFloats;
  return a.tensor.stride % 512 == 0 && resultColumns >= 512;
}

// Copies `source` into panels of kWidth columns, each with contiguous rows, and pads with zeros.
template <size_t kWidth>
void packPanels(const TensorView source, float* packed) {
  constexpr size_t kRowsPerPass = 8;  // Avoids cache conflict misses with power-of-two strides.
  const size_t fullColumns = source.columns / kWidth * kWidth;
  for (size_t first = 0; first < source.rows; first += kRowsPerPass) {
    const size_t end = std::min(first + kRowsPerPass, source.rows);
    for (size_t column = 0; column < fullColumns; column += kWidth) {
      for (size_t row = first; row < end; ++row) {
        std::memcpy(packed + column * source.rows + row * kWidth,
                    source.getRow<float>(row) + column, kWidth * sizeof(float));
      }
    }
  }
  if (fullColumns == source.columns) return;
  float* panel = packed + fullColumns * source.rows;
  std::fill_n(panel, source.rows * kWidth, 0.0F);
  for (size_t column = fullColumns; column < source.columns; ++column, ++panel) {
    for (size_t row = 0; row < source.rows; ++row) {
      panel[row * kWidth] = source.getRow<float>(row)[column];
    }
  }
}

void packB(GemmOperand b, float* packed) {
  const TensorView source = b.tensor;
  if (!b.isTransposed) return packPanels<kTileColumns>(source, packed);
  for (size_t row = 0; row < source.rows; row += kTileColumns) {
    const size_t count = std::min(kTileColumns, source.rows - row);
    const TensorView panel{packed + row * source.columns, DType::F32, source.columns, kTileColumns};
    if (count < kTileColumns) std::fill_n(panel.getRow<float>(0), panel.size(), 0.0F);
    transposeRows(source.sliceRows({row, row + count}), {0, count}, panel);
  }
}

// The product of all rows of `a` with one packed block of `b`.
struct BlockGemm {
  IndexedMatrix a;
  const float* packedB;
  size_t columnCount;
  IndexedRows c;
  GemmEpilogue epilogue;
};

// Computes kRows consecutive rows of a BlockGemm, one tile at a time.
template <size_t kRows>
class RowStrip {
 public:
  [[gnu::flatten]] static void compute(const BlockGemm& block, size_t firstRow) {
    const RowStrip strip(block, firstRow);
    for (size_t column = 0; column < block.columnCount; column += kTileColumns) {
      strip.prefetchResult(column);
      Tile tile = column + kVectorFloats < block.columnCount ? strip.multiplyTile<true>(column)
                                                             : strip.multiplyTile<false>(column);
      if (column + kTileColumns <= block.columnCount) {
        strip.storeTile<false>(column, tile);
      } else {
        strip.storeTile<true>(column, tile);
      }
    }
  }

 private:
  using Tile = std::array<__m256, 2 * kRows>;  // Two vectors per row.

  RowStrip(const BlockGemm& block, size_t firstRow)
      : block_(block), cRowOffsets_(&block.c.rowOffsets[firstRow]) {
    for (size_t i = 0; i < kRows; ++i) aRows_[i] = block.a.data + block.a.rowOffsets[firstRow + i];
  }

  void prefetchResult(size_t column) const {
    for (size_t i = 0; i < kRows; ++i) {
      const size_t offset = cRowOffsets_[i] + column + kTileColumns - 1;
      __builtin_prefetch(block_.c.data + offset);
      if (const float* mask = block_.epilogue.reluOutput) __builtin_prefetch(mask + offset);
    }
  }

  template <bool kHasRightHalf>
  Tile multiplyTile(size_t column) const {
    const std::span<const size_t> offsets = block_.a.columnOffsets;
    const float* b = block_.packedB + column * offsets.size();
    std::array<const float*, kRows> aRows = aRows_;
    Tile sums;
#pragma GCC unroll 6
    for (size_t i = 0; i < kRows; ++i) {
      asm("" : "+r"(aRows[i]));  // Keeps GCC from recomputing the address in the loop.
      sums[2 * i] = sums[2 * i + 1] = _mm256_setzero_ps();
    }
#pragma GCC unroll 4
    for (const size_t offset : offsets) {
      const __m256 left = _mm256_load_ps(b);
      const __m256 right = _mm256_load_ps(b + kVectorFloats);
      b += kTileColumns;
#pragma GCC unroll 6
      for (size_t i = 0; i < kRows; ++i) {
        const __m256 factor = _mm256_set1_ps(aRows[i][offset]);
        sums[2 * i] = _mm256_fmadd_ps(factor, left, sums[2 * i]);
        if (kHasRightHalf) sums[2 * i + 1] = _mm256_fmadd_ps(factor, right, sums[2 * i + 1]);
      }
    }
    return sums;
  }

  // With kIsPartial, the tile extends past the last column.
  template <bool kIsPartial>
  void storeTile(size_t column, Tile& sums) const {
    const GemmEpilogue& epilogue = block_.epilogue;
    float* c = block_.c.data;
    const auto getMask = [remaining = static_cast<int>(block_.columnCount - column)](size_t index) {
      return _mm256_cmpgt_epi32(_mm256_set1_epi32(index % 2 == 0 ? remaining : remaining - 8),
                                _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    };
    const auto load = [&](const float* address, size_t index) {
      return kIsPartial ? _mm256_maskload_ps(address, getMask(index)) : _mm256_loadu_ps(address);
    };
    const auto forEachVector = [&](const auto& visit) {
#pragma GCC unroll 6
      for (size_t i = 0; i < kRows; ++i) {
        const size_t offset = cRowOffsets_[i] + column;
        visit(2 * i, offset);
        visit(2 * i + 1, offset + kVectorFloats);
      }
    };
    const __m256 zero = _mm256_setzero_ps();
    if (epilogue.scale != 1) forEachVector([&](size_t i, size_t) { sums[i] *= epilogue.scale; });
    if (epilogue.mode == WriteMode::Accumulate) {
      forEachVector([&](size_t i, size_t offset) { sums[i] += load(c + offset, i); });
    }
    if (epilogue.bias != nullptr) {
      forEachVector([&](size_t i, size_t) {
        sums[i] += load(epilogue.bias + column + i % 2 * kVectorFloats, i);
      });
    }
    // _mm256_max_ps returns its second operand if either operand is NaN, so this ReLU propagates
    // NaN.
    if (epilogue.appliesRelu) {
      forEachVector([&](size_t i, size_t) { sums[i] = _mm256_max_ps(zero, sums[i]); });
    }
    if (epilogue.reluOutput != nullptr) {
      forEachVector([&](size_t i, size_t offset) {
        const __m256 output = load(epilogue.reluOutput + offset, i);
        sums[i] = _mm256_and_ps(sums[i], _mm256_cmp_ps(output, zero, _CMP_GT_OQ));
      });
    }
    forEachVector([&](size_t i, size_t offset) {
      if (kIsPartial) return _mm256_maskstore_ps(c + offset, getMask(i), sums[i]);
      _mm256_storeu_ps(c + offset, sums[i]);
    });
  }

  const BlockGemm& block_;
  const size_t* cRowOffsets_;
  std::array<const float*, kRows> aRows_{};
};

void multiplyBlock(const BlockGemm& block) {
  static constexpr std::array kStripFunctions{RowStrip<1>::compute, RowStrip<2>::compute,
                                              RowStrip<3>::compute, RowStrip<4>::compute,
                                              RowStrip<5>::compute, RowStrip<6>::compute};
  const size_t rowCount = block.a.rowOffsets.size();
  for (size_t row = 0; row < rowCount;) {
    // A tile of under 4 rows cannot hide the FMA latency, so 7 to 9 remaining rows are split into a
    // strip of 4 rows and a strip of the rest.
    const size_t remaining = rowCount - row;
    const size_t height =
        remaining > kTileRows && remaining < 10 ? 4 : std::min(remaining, kTileRows);
    kStripFunctions[height - 1](block, row);
    row += height;
  }
}

}  // namespace

std::span<const size_t> fillOffsets(std::vector<size_t>& offsets, size_t count, size_t stride) {
  offsets.resize(count);
  for (size_t i = 0; i < count; ++i) offsets[i] = i * stride;
  return offsets;
}

GemmOperand sliceOperand(GemmOperand operand, IndexRange rows, IndexRange columns) {
  if (operand.isTransposed) std::swap(rows, columns);
  return {{operand.tensor.getRow<float>(rows.begin) + columns.begin, DType::F32, rows.size(),
           columns.size(), operand.tensor.stride},
          operand.isTransposed};
}

// The packed rows of `a` follow the packed block of `b`, in the same huge page.
float* Avx2Gemm::getPackedB() {
  return workspace_.reserve<float>(kPackedBFloats +
                                   kMaxPackedARows * (kMaxBlockK + kCacheLineFloats));
}

IndexedMatrix Avx2Gemm::packA(GemmOperand a) {
  const TensorView source = a.tensor;
  float* packed = getPackedB() + kPackedBFloats;
  if (!a.isTransposed) {
    // A stride of an odd number of cache lines avoids conflict misses.
    const size_t stride = roundUp(source.columns, kCacheLineFloats) | kCacheLineFloats;
    for (size_t row = 0; row < source.rows; ++row) {
      std::copy_n(source.getRow<float>(row), source.columns, packed + row * stride);
    }
    return {packed, fillOffsets(aRowOffsets_, source.rows, stride),
            fillOffsets(aColumnOffsets_, source.columns, 1)};
  }
  packPanels<kTileRows>(source, packed);
  aRowOffsets_.resize(source.columns);
  for (size_t i = 0; i < source.columns; ++i) {
    aRowOffsets_[i] = i / kTileRows * kTileRows * source.rows + i % kTileRows;
  }
  return {packed, aRowOffsets_, fillOffsets(aColumnOffsets_, source.rows, kTileRows)};
}

void Avx2Gemm::multiply(IndexedMatrix a, GemmOperand b, IndexedRows c,
                        const GemmEpilogue& epilogue) {
  const size_t lengthK = a.columnOffsets.size();
  const size_t width = b.isTransposed ? b.tensor.rows : b.tensor.columns;
  const size_t blockK = getBlockSize(lengthK, getMaxBlockK(a, width), kCacheLineFloats);
  const size_t blockWidth = getBlockSize(width, kPackedBFloats / blockK, kTileColumns);
  float* packedB = getPackedB();
  for (size_t k = 0; k < lengthK; k += blockK) {
    const IndexRange rangeK{k, std::min(k + blockK, lengthK)};
    for (size_t column = 0; column < width; column += blockWidth) {
      const IndexRange columns{column, std::min(column + blockWidth, width)};
      packB(sliceOperand(b, rangeK, columns), packedB);
      multiplyBlock({{a.data, a.rowOffsets, a.columnOffsets.subspan(k, rangeK.size())},
                     packedB,
                     columns.size(),
                     {c.data + column, c.rowOffsets},
                     getPartialEpilogue(epilogue, rangeK, lengthK).advance(column, column)});
    }
  }
}

void Avx2Gemm::multiply(GemmOperand a, GemmOperand b, TensorView c, const GemmEpilogue& epilogue) {
  if (c.size() == 0) return;
  const size_t lengthK = a.isTransposed ? a.tensor.rows : a.tensor.columns;
  const size_t stride = a.tensor.stride;
  if (!shouldPackA(a, c.columns)) {
    return multiply(
        {a.tensor.getRow<float>(0), fillOffsets(aRowOffsets_, c.rows, a.isTransposed ? 1 : stride),
         fillOffsets(aColumnOffsets_, lengthK, a.isTransposed ? stride : 1)},
        b, {c.getRow<float>(0), fillOffsets(cRowOffsets_, c.rows, c.stride)}, epilogue);
  }

  const size_t blockHeight = getBlockSize(c.rows, kMaxPackedARows, kTileRows);
  const size_t blockK = getBlockSize(lengthK, kMaxBlockK, kCacheLineFloats);
  for (size_t row = 0; row < c.rows; row += blockHeight) {
    const IndexRange rows{row, std::min(row + blockHeight, c.rows)};
    for (size_t k = 0; k < lengthK; k += blockK) {
      const IndexRange rangeK{k, std::min(k + blockK, lengthK)};
      multiply(packA(sliceOperand(a, rows, rangeK)), sliceOperand(b, rangeK, {0, c.columns}),
               {c.getRow<float>(row), fillOffsets(cRowOffsets_, rows.size(), c.stride)},
               getPartialEpilogue(epilogue, rangeK, lengthK).advance(row * c.stride, 0));
    }
  }
}

}  // namespace lockstep
