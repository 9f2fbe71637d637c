#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <utility>

// The values of spec.sync.strategy and spec.sync.compression.method, and their properties. Each
// table has one row for each enumerator, in the same order.
namespace lockstep {

enum class StrategyKind : uint8_t {
  Auto,
  AllReduce,
  Hierarchical,
  ReduceScatter,
  Async,
  LocalSgd,
  Diloco,
};

struct StrategyTraits {
  std::string_view name;          // The value in the manifest.
  bool shardsOptimizer = false;   // Each rank holds 1/N of the optimizer state (ZeRO-1).
  bool allowsStaleness = false;   // A gradient may be computed on weights that lack an update.
  bool isLocalSgd = false;        // Ranks communicate only once every `sync.every` steps.
  bool hasOuterMomentum = false;  // The state includes the momentum of an outer optimizer.
  bool supportsBalance = false;
  bool supportsPipeline = false;
};

constexpr std::array<StrategyTraits, 7> kStrategyTraits{{
    {.name = "auto", .supportsBalance = true, .supportsPipeline = true},
    {.name = "allReduce", .supportsBalance = true, .supportsPipeline = true},
    {.name = "hierarchical", .supportsBalance = true},
    {.name = "reduceScatter", .shardsOptimizer = true},
    {.name = "async", .allowsStaleness = true},
    {.name = "localSgd", .allowsStaleness = true, .isLocalSgd = true},
    {.name = "diloco", .allowsStaleness = true, .isLocalSgd = true, .hasOuterMomentum = true},
}};

enum class CodecKind : uint8_t { None, Bf16, Int8, TopK, RandomK, PowerSgd };

struct CodecTraits {
  std::string_view name;  // The value in the manifest.
  // What the codec omits from a gradient is kept as a residual, and added to the next gradient.
  bool usesErrorFeedback = false;
  bool supportsReduceScatter = false;
  bool usesAllToAll = false;  // Each rank needs a connection to every other rank.
  bool runsOnGpu = false;     // On NCCL, the gradient stays in device memory.
};

constexpr std::array<CodecTraits, 6> kCodecTraits{{
    {.name = "none", .supportsReduceScatter = true, .runsOnGpu = true},
    {.name = "bf16", .supportsReduceScatter = true, .usesAllToAll = true, .runsOnGpu = true},
    {.name = "int8", .supportsReduceScatter = true, .usesAllToAll = true},
    {.name = "topK", .usesErrorFeedback = true},
    {.name = "randomK", .usesErrorFeedback = true},
    {.name = "powerSgd", .usesErrorFeedback = true},
}};

constexpr const StrategyTraits& getTraits(StrategyKind kind) {
  return kStrategyTraits[std::to_underlying(kind)];
}

constexpr const CodecTraits& getTraits(CodecKind kind) {
  return kCodecTraits[std::to_underlying(kind)];
}

}  // namespace lockstep
