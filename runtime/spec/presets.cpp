#include "spec/presets.h"

#include <nlohmann/json.hpp>

#include "spec/sync_traits.h"

namespace lockstep {
namespace {

struct Preset {
  std::string_view name;
  std::string_view backend;
  StrategyKind strategy;
  int bucketSizeMb;
  bool overlap;
  CodecKind codec;
  int minWorkersForCodec;
};

constexpr std::array<Preset, 5> kPresets{{
    {"cpuMpi", "mpi", StrategyKind::AllReduce, 10, false, CodecKind::None, 1},
    {"gpuNccl", "nccl", StrategyKind::AllReduce, 25, true, CodecKind::Bf16, 8},
    {"mixedGloo", "gloo", StrategyKind::AllReduce, 15, true, CodecKind::Bf16, 5},
    {"largeScale", "nccl", StrategyKind::ReduceScatter, 50, true, CodecKind::Bf16, 1},
    {"lowBandwidth", "gloo", StrategyKind::AllReduce, 5, true, CodecKind::PowerSgd, 1},
}};

}  // namespace

// This runs before schema validation, so any field of `document` may be absent or of the wrong
// type.
bool applyPreset(Json& document) {
  const Json::json_pointer presetPath("/spec/sync/preset");
  if (!document.contains(presetPath) || !document[presetPath].is_string()) return false;
  const auto* preset =
      std::ranges::find(kPresets, document[presetPath].get<std::string>(), &Preset::name);
  if (preset == kPresets.end()) return false;

  Json& spec = document["spec"];
  const auto getCount = [&](const char* field) {
    return spec.contains(field) && spec[field].is_number() ? spec[field].get<double>() : 1;
  };
  const auto setDefault = [](Json& field, const Json& value) {
    return field.is_null() && !(field = value).is_null();
  };
  // A manifest that is valid at one worker count must be valid at every worker count.
  // `reproducible` forbids compression, so it disables a codec that depends on the worker count.
  const Json::json_pointer reproducible("/training/reproducible");
  const bool mustBeExact = spec.contains(reproducible) && spec[reproducible] == true;
  const bool compresses = preset->minWorkersForCodec == 1 ||
                          (!mustBeExact && getCount("replicas") * getCount("workersPerPod") >=
                                               preset->minWorkersForCodec);
  Json& sync = spec["sync"];
  setDefault(sync["backend"], preset->backend);
  setDefault(sync["strategy"], getTraits(preset->strategy).name);
  setDefault(sync["bucketSizeMb"], preset->bucketSizeMb);
  setDefault(sync["overlap"], preset->overlap);
  Json& compression = sync["compression"];
  return (compression.is_null() || compression.is_object()) &&
         setDefault(compression["method"],
                    getTraits(compresses ? preset->codec : CodecKind::None).name);
}

}  // namespace lockstep
