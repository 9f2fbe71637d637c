#include "train/model_metadata.h"

#include <map>
#include <ranges>

#include "base/error.h"
#include "spec/spec_json.h"

namespace lockstep {

// clang-format off
NLOHMANN_JSON_SERIALIZE_ENUM(MissingValuePolicy, {{MissingValuePolicy::Error, "error"}, {MissingValuePolicy::Mean, "mean"},
    {MissingValuePolicy::Drop, "drop"}})
NLOHMANN_JSON_SERIALIZE_ENUM(DateOrder, {{DateOrder::Unknown, ""}, {DateOrder::DayFirst, "dayFirst"},
    {DateOrder::MonthFirst, "monthFirst"}})
LOCKSTEP_JSON_FIELDS(NumberFormat,
    requiredKey("unit", self.unit), requiredKey("thousandsSeparator", self.thousandsSeparator),
    requiredKey("dateOrder", self.dateOrder))
LOCKSTEP_JSON_FIELDS(CsvColumn,
    requiredKey("name", self.name), requiredKey("categories", self.categories),
    optionalKey("format", self.format))
LOCKSTEP_JSON_FIELDS(CsvEncoding,
    requiredKey("columns", self.columns), requiredKey("classes", self.classes),
    requiredKey("missing", self.missing), requiredKey("means", self.means),
    optionalKey("labelFormat", self.labelFormat))
LOCKSTEP_JSON_FIELDS(FeatureStats,
    requiredKey("means", self.means), requiredKey("deviations", self.stddevs))
LOCKSTEP_JSON_FIELDS(Preprocessing,
    requiredKey("scale", self.scale), requiredKey("moments", self.featureStats),
    optionalKey("doublePrecision", self.isDoublePrecision))
LOCKSTEP_JSON_FIELDS(ModelMetadata,
    requiredKey("inputShape", self.inputShape), requiredKey("layers", self.layers),
    requiredKey("loss", self.loss), requiredKey("preparation", self.preprocessing),
    optionalKey("table", self.csvEncoding))
// clang-format on

namespace {

constexpr int kMetadataFormat = 1;

template <typename Kind>
Kind parseName(const std::string& name, const std::map<std::string, Kind>& kinds) {
  if (!kinds.contains(name)) throw InputError("unsupported layer type or loss '{}'", name);
  return kinds.at(name);
}

LayerPointer makeLayer(const LayerSpec& layer, const Shape& input, uint64_t dropoutIndex) {
  if (layer.type == "linear") return makeLinear(input, layer.units);
  if (layer.type == "flatten") return makeFlatten(input);
  if (layer.type == "layerNorm") return makeLayerNorm(input);
  if (layer.type == "batchNorm") return makeBatchNorm(input);
  // The layers in a model file have not been validated against the schema.
  constexpr size_t kMaxWindowSize = 4096;
  if ((layer.type.ends_with("2d") && layer.kernel == 0) ||
      (layer.type == "conv2d" && layer.stride == 0) ||
      std::max({layer.kernel, layer.stride, layer.padding}) > kMaxWindowSize) {
    throw InputError("kernel={}, stride={} or padding={} is out of range; the maximum is {}",
                     layer.kernel, layer.stride, layer.padding, kMaxWindowSize);
  }
  if (layer.type == "maxPool2d") return makePool(input, PoolKind::Max, layer.kernel);
  if (layer.type == "avgPool2d") return makePool(input, PoolKind::Average, layer.kernel);
  if (layer.type == "conv2d") {
    return makeConvolution(input, layer.channels, {layer.kernel, layer.stride, layer.padding});
  }
  if (layer.type == "dropout") {
    return makeDropout(input, static_cast<float>(layer.rate), dropoutIndex);
  }
  return makeActivation(input,
                        parseName<Activation>(layer.type, {{"relu", Activation::Relu},
                                                           {"gelu", Activation::Gelu},
                                                           {"tanh", Activation::Tanh},
                                                           {"sigmoid", Activation::Sigmoid}}));
}

// Layers are named by their indices, as in a torch.nn.Sequential.
void addLayers(Network& network, const std::vector<LayerSpec>& layers, const std::string& prefix,
               const std::string& field) {
  for (const auto& [index, layer] : std::views::enumerate(layers)) {
    const std::string name = prefix + std::to_string(index);
    withContext(fmt::format("{}[{}]", field, index), [&] {
      if (layer.type == "residual") {
        return network.addResidual([&] { addLayers(network, layer.layers, name + ".", "layers"); });
      }
      const auto dropouts = std::ranges::count(network.nodes(), "dropout", &Network::Node::type);
      network.add(name, layer.type, makeLayer(layer, network.outputShape(), dropouts));
      if (countElements(network.outputShape()) == 0) {
        throw InputError("the layer's output shape {} has no elements",
                         formatShape(network.outputShape()));
      }
    });
  }
}

bool isConsistent(const ModelMetadata& metadata) {
  const size_t features = metadata.inputShape.empty() ? 0 : countElements(metadata.inputShape);
  const auto fits = [&](const std::vector<double>& perFeatureValues) {
    return perFeatureValues.empty() || perFeatureValues.size() == features;
  };
  const FeatureStats& featureStats = metadata.preprocessing.featureStats;
  return features > 0 && fits(featureStats.means) &&
         featureStats.stddevs.size() == featureStats.means.size() &&
         !std::ranges::contains(featureStats.stddevs, 0.0F) && !metadata.layers.empty() &&
         (!metadata.csvEncoding ||
          (metadata.csvEncoding->countFeatures() == features && fits(metadata.csvEncoding->means)));
}

}  // namespace

ModelMetadata ModelMetadata::parse(const std::string& text) try {
  const Json stored = parseWithDepthLimit(text);
  if (stored.at("format") != kMetadataFormat) {
    throw InputError(
        "its model metadata has format version {}, but this release supports version {}; upgrade "
        "Lockstep",
        stored.at("format").dump(), kMetadataFormat);
  }
  ModelMetadata metadata{.preprocessing = {.isDoublePrecision = false}};
  stored.get_to(metadata);
  if (!isConsistent(metadata)) throw InputError("its model metadata is inconsistent");
  return metadata;
} catch (const Json::exception& error) {
  throw InputError("its model metadata is corrupt: {}", error.what());
}

std::string ModelMetadata::serialize() const {
  Json stored = *this;
  stored["format"] = kMetadataFormat;
  return toJsonString(stored);
}

LossKind parseLossKind(const std::string& name) {
  return parseName<LossKind>(name, {{"crossEntropy", LossKind::CrossEntropy},
                                    {"binaryCrossEntropy", LossKind::BinaryCrossEntropy},
                                    {"mse", LossKind::MeanSquaredError}});
}

Network makeNetwork(const Shape& input, const std::vector<LayerSpec>& layers) {
  Network network(input);
  addLayers(network, layers, "", "spec.model.layers");
  network.requireMemoryFormat(MemoryFormat::Contiguous);
  return network;
}

}  // namespace lockstep
