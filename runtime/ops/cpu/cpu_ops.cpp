#include "ops/cpu/cpu_ops.h"

#include <numeric>

#include "ops/portable/kernel_call.h"

namespace lockstep {
namespace {

template <typename Source, typename Output>
void gatherRange(const GatherArgs gather, std::span<const size_t> rowIndices, IndexRange rows) {
  constexpr size_t kPrefetchDistance = 4;
  constexpr size_t kPrefetchBytes = 1024;  // The hardware prefetcher fetches the rest of a row.
  const size_t width = gather.output.columns;
  const auto* table = reinterpret_cast<const Source*>(gather.table.data);
  for (size_t row = rows.begin; row < rows.end; ++row) {
    const auto* next = reinterpret_cast<const std::byte*>(
        table + rowIndices[std::min(row + kPrefetchDistance, rows.end - 1)] * width);
    for (size_t offset = 0; offset < std::min(width * sizeof(Source), kPrefetchBytes);
         offset += kCacheLineBytes) {
      __builtin_prefetch(next + offset);
    }
    const Source* source = table + rowIndices[row] * width;
    auto* output = gather.output.getRow<Output>(row);
    for (size_t i = 0; i < width; ++i) {
      if constexpr (std::is_integral_v<Output>) {
        output[i] = static_cast<Output>(+source[i]);
      } else {
        output[i] = static_cast<Output>(gather.preprocess(static_cast<float>(source[i]), i));
      }
    }
  }
}

}  // namespace

CpuOps::CpuOps(CpuDevice& device)
    : device_(device),
      buffers_(BufferCount, Workspace(device)),
      partialSums_(device),
      sortedTokens_(device),
      attention_(
          device, *this, [this](const BatchedGemmArgs& batch) { batchedGemm(batch); },
          BlockwiseAttention::kCpuBlockSize),
      avx2Convolution_(device, *this) {}

void CpuOps::gatherRows(std::span<const size_t> rowIndices,
                        const std::array<GatherArgs, 2>& gathers) {
  for (const GatherArgs& gather : gathers) {
    if (gather.output.columns == 0) continue;
    parallelFor(rowIndices.size(), gather.output.columns, [&](IndexRange rows, int /*task*/) {
      visitDType(gather.table.type, [&]<typename Source>(Source) {
        if (gather.output.dtype == DType::I32) {
          return gatherRange<Source, int32_t>(gather, rowIndices, rows);
        }
        visitFloatType(gather.output.dtype, [&]<typename Output>(Output) {
          gatherRange<Source, Output>(gather, rowIndices, rows);
        });
      });
    });
  }
}

void CpuOps::embeddingBackward(TensorView tokens, TensorView gradOutput, TensorView gradTable) {
  const size_t count = tokens.size();
  auto* ids = sortedTokens_.reserve<int32_t>(2 * count);
  const std::span indices(ids + count, count);
  const auto getId = [&](int32_t index) { return tokens.getRow<int32_t>(0)[index]; };
  std::ranges::iota(indices, 0);
  std::ranges::sort(indices, {}, [&](int32_t index) { return std::pair(getId(index), index); });
  std::ranges::transform(indices, ids, getId);
  launch(kernels::TokenEmbeddingBackward{{gradOutput}, {ids, indices.data()}, gradTable});
}

}  // namespace lockstep
