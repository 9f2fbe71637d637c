// A kernel for fp32 GEMMs that are bound by latency, not by arithmetic. The output is split into
// tiles small enough to occupy the whole GPU, and the threads of a tile's block split the k
// dimension between them.

#include "device/cuda/launch.cuh"
#include "ops/cuda/cuda_ops.h"
#include "ops/portable/formulas.h"

namespace lockstep::cuda {
namespace {

constexpr int kSmallTileSize = 16;
constexpr int kLargeTileSize = 32;
constexpr int kThreadTile = 4;  // A thread computes this many rows and columns.
constexpr int kLoadsPerThread = 8;
constexpr int kChunkFloats = kLoadsPerThread * kBlockSize;  // The size of a Chunk.
// Each shared-memory row is padded by kThreadTile floats, which avoids bank conflicts.
constexpr int kSharedFloats = 2 * kChunkFloats / kSmallTileSize * (kSmallTileSize + kThreadTile);

// An operand as `count` vectors along the k dimension: the rows of a, or the columns of b.
struct Operand {
  const float* data;
  int count;
  int vectorStride;
  int strideK;
  bool hasOnesVector;  // Appends a column of ones to b, which yields the row sums of a.
};

struct TiledGemm {
  GemmArgs gemm;
  Operand a;
  Operand b;
  int lengthK;
  int tileSize;
  int tileColumnCount;
  int tileCount;
};

// The next kChunkK elements along k of the kTileSize vectors that a tile needs from one operand.
// load() reads them into registers, and store() writes them to shared memory.
template <int kTileSize>
class Chunk {
 public:
  static constexpr int kChunkK = kChunkFloats / kTileSize;
  static constexpr int kPitch = kTileSize + kThreadTile;

  // Adjacent threads read adjacent floats, whether or not the operand is transposed.
  __device__ Chunk(const Operand& operand, int firstVector)
      : operand_(operand), firstVector_(firstVector) {
    constexpr int kSector = 8;  // The floats in a 32-byte memory sector.
    const int thread = static_cast<int>(threadIdx.x);
    const bool isKContiguous = operand.strideK == 1;
    vector_ = isKContiguous ? thread / kSector % kTileSize : thread % kTileSize;
    k_ = isKContiguous ? thread % kSector + thread / (kSector * kTileSize) * kSector
                       : thread / kTileSize;
  }

  __device__ void load(int firstK, int lengthK) {
    const int vector = firstVector_ + vector_;
    const float* source = operand_.data + vector * operand_.vectorStride;
    const float fillValue = operand_.hasOnesVector && vector == operand_.count ? 1 : 0;
#pragma unroll
    for (int i = 0; i < kLoadsPerThread; ++i) {
      const int k = firstK + k_ + i * kStep;
      values_[i] =
          vector < operand_.count && k < lengthK ? source[k * operand_.strideK] : fillValue;
    }
  }

  __device__ void store(float* shared) const {
#pragma unroll
    for (int i = 0; i < kLoadsPerThread; ++i)
      shared[(k_ + i * kStep) * kPitch + vector_] = values_[i];
  }

 private:
  static constexpr int kStep = kBlockSize / kTileSize;

  const Operand& operand_;
  int firstVector_;
  int vector_;
  int k_;
  std::array<float, kLoadsPerThread> values_;
};

// Writes one element of the output. prefetch() loads its bias or previous value, and `reluOutput`,
// before the main loop.
class Epilogue {
 public:
  __device__ void prefetch(const TiledGemm& tiled, int row, int column) {
    const GemmArgs& gemm = tiled.gemm;
    const int index = row * tiled.b.count + column;
    const bool isSum = column == tiled.b.count && gemm.rowSums != nullptr;
    if (row >= tiled.a.count || (column >= tiled.b.count && !isSum)) return;
    output_ = isSum ? gemm.rowSums + row : gemm.c.getRow<float>(0) + index;
    if (gemm.mode == WriteMode::Accumulate) addend_ = *output_;
    if (gemm.bias) addend_ = gemm.bias.getRow<float>(0)[column];
    if (gemm.reluOutput != nullptr) reluOutput_ = gemm.reluOutput[index];
  }

  __device__ void write(const TiledGemm& tiled, float sum) const {
    if (output_ == nullptr) return;
    sum = formulas::reluBackward(reluOutput_, sum + addend_);
    *output_ = tiled.gemm.appliesRelu ? formulas::relu(sum) : sum;
  }

 private:
  float* output_ = nullptr;
  float addend_ = 0;
  float reluOutput_ = 1;
};

template <int kTileSize>
__device__ void computeTile(const TiledGemm& tiled, int tile, float* shared) {
  using TileChunk = Chunk<kTileSize>;
  constexpr int kThreadTileCount = kTileSize / kThreadTile;
  constexpr int kSplitCount =
      kBlockSize / (kThreadTileCount * kThreadTileCount);  // The split-k factor.
  constexpr int kOutputsPerThread = kTileSize * kTileSize / kBlockSize;
  const int thread = static_cast<int>(threadIdx.x);
  const int split = thread / (kThreadTileCount * kThreadTileCount);
  const int threadRow = thread / kThreadTileCount % kThreadTileCount * kThreadTile;
  const int threadColumn = thread % kThreadTileCount * kThreadTile;
  const int firstRow = tile / tiled.tileColumnCount * kTileSize;
  const int firstColumn = tile % tiled.tileColumnCount * kTileSize;
  float* const sharedB = shared + TileChunk::kChunkK * TileChunk::kPitch;
  TileChunk a(tiled.a, firstRow);
  TileChunk b(tiled.b, firstColumn);

  gridDependencySync();
  a.load(0, tiled.lengthK);
  b.load(0, tiled.lengthK);
  std::array<Epilogue, kOutputsPerThread> epilogues;
#pragma unroll
  for (int i = 0; i < kOutputsPerThread; ++i) {
    const int index = thread + i * int{kBlockSize};
    epilogues[i].prefetch(tiled, firstRow + index / kTileSize, firstColumn + index % kTileSize);
  }
  std::array<float4, kThreadTile> sums{};
  for (int firstK = 0; firstK < tiled.lengthK; firstK += TileChunk::kChunkK) {
    a.store(shared);
    b.store(sharedB);
    __syncthreads();
    a.load(firstK + TileChunk::kChunkK, tiled.lengthK);
    b.load(firstK + TileChunk::kChunkK, tiled.lengthK);
#pragma unroll
    for (int i = 0; i < TileChunk::kChunkK / kSplitCount; ++i) {
      const int k = split + i * kSplitCount;  // Past lengthK, the chunk of a is zero.
      const auto aValues =
          *reinterpret_cast<const float4*>(shared + k * TileChunk::kPitch + threadRow);
      const auto bValues =
          *reinterpret_cast<const float4*>(sharedB + k * TileChunk::kPitch + threadColumn);
      const std::array rows{aValues.x, aValues.y, aValues.z, aValues.w};
#pragma unroll
      for (int row = 0; row < kThreadTile; ++row) {
        float4& sum = sums[row];
        sum = {fmaf(rows[row], bValues.x, sum.x), fmaf(rows[row], bValues.y, sum.y),
               fmaf(rows[row], bValues.z, sum.z), fmaf(rows[row], bValues.w, sum.w)};
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int row = 0; row < kThreadTile; ++row) {
    *reinterpret_cast<float4*>(shared + (split * kTileSize + threadRow + row) * kTileSize +
                               threadColumn) = sums[row];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kOutputsPerThread; ++i) {
    float sum = 0;
#pragma unroll
    for (int source = 0; source < kSplitCount; ++source)
      sum += shared[source * kTileSize * kTileSize + thread + i * kBlockSize];
    epilogues[i].write(tiled, sum);
  }
}

Operand makeOperand(TensorView matrix, bool areRows, bool hasOnesVector) {
  const auto rows = static_cast<int>(matrix.rows);
  const auto columns = static_cast<int>(matrix.columns);
  if (areRows) return {matrix.getRow<float>(0), rows, columns, 1, hasOnesVector};
  return {matrix.getRow<float>(0), columns, 1, columns, hasOnesVector};
}

TiledGemm chooseTiles(const GemmArgs& gemm) {
  constexpr int kMinTileCount = 100;
  const bool hasRowSums = gemm.rowSums != nullptr;
  TiledGemm tiled{.gemm = gemm,
                  .a = makeOperand(gemm.a.tensor, !gemm.a.isTransposed, false),
                  .b = makeOperand(gemm.b.tensor, gemm.b.isTransposed, hasRowSums),
                  .lengthK = static_cast<int>(gemm.k())};
  for (const int tileSize : {kLargeTileSize, kSmallTileSize}) {
    tiled.tileSize = tileSize;
    tiled.tileColumnCount = ceilDiv(tiled.b.count + (hasRowSums ? 1 : 0), tileSize);
    tiled.tileCount = tiled.tileColumnCount * ceilDiv(tiled.a.count, tileSize);
    if (tiled.tileCount >= kMinTileCount) break;
  }
  return tiled;
}

}  // namespace

void CudaOps::smallGemms(std::span<const GemmArgs> gemms) {
  const std::array tiledGemms{chooseTiles(gemms.front()), chooseTiles(gemms.back())};
  const int tileCount = tiledGemms[0].tileCount + (gemms.size() > 1 ? tiledGemms[1].tileCount : 0);
  launchGrid(getContext(), tileCount, [=] __device__() {
    alignas(float4) __shared__ std::array<float, kSharedFloats> shared;
    const int block = static_cast<int>(blockIdx.x);
    const bool isSecond = block >= tiledGemms[0].tileCount;
    const TiledGemm& tiled = tiledGemms[isSecond ? 1 : 0];
    const int tile = isSecond ? block - tiledGemms[0].tileCount : block;
    if (tiled.tileSize == kLargeTileSize)
      return computeTile<kLargeTileSize>(tiled, tile, shared.data());
    computeTile<kSmallTileSize>(tiled, tile, shared.data());
  });
}

}  // namespace lockstep::cuda
