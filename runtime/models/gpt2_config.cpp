#include "models/gpt2_config.h"

#include <algorithm>

#include "base/error.h"
#include "base/json_fields.h"

namespace lockstep {
namespace {

constexpr size_t kMaxConfigBytes = size_t{1} << 20;

Json readConfig(const Path& file) try {
  Json config = parseWithDepthLimit(readText(file, kMaxConfigBytes));
  if (!config.is_object()) throw InputError("{} is not a JSON object", file.string());
  return config;
} catch (const Json::exception& error) {
  throw InputError("{} is not valid JSON: {}", file.string(), error.what());
}

std::string listUnsupportedSettings(const Json& config) {
  // The first value of each setting is its default. The activations are all the tanh form of GELU.
  const std::vector<std::pair<const char*, std::vector<Json>>> supportedValues{
      {"model_type", {"gpt2"}},
      {"activation_function",
       {"gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"}},
      {"layer_norm_epsilon", {1e-5, 1e-5F}},
      {"scale_attn_weights", {true}},
      {"scale_attn_by_inverse_layer_idx", {false}},
      {"add_cross_attention", {false}},
      {"tie_word_embeddings", {true}}};
  std::string list;
  for (const auto& [key, values] : supportedValues) {
    if (!config.contains(key) || std::ranges::contains(values, config[key])) continue;
    list += fmt::format("{}{} is {:.60}, not {}", list.empty() ? "" : "; ", key,
                        toJsonString(config[key]), toJsonString(values.front()));
  }
  return list;
}

void checkHeadCount(const Json& config, const Path& file, size_t headCount) {
  constexpr size_t kDefaultHeadCount = 12;
  // A Hugging Face config has "model_type", and may omit a setting that has its default value.
  const Json defaultCount = config.contains("model_type") ? kDefaultHeadCount : headCount;
  const Json stored = config.value("num_attention_heads", config.value("n_head", defaultCount));
  if (stored == headCount) return;
  throw InputError("spec.model.gpt2.heads: is {}, but {} says that the weights have {}", headCount,
                   file.string(), toJsonString(stored));
}

}  // namespace

void applyGpt2Config(const Path& file, Gpt2& model) {
  const Json config = withContext("spec.model.weights", [&] { return readConfig(file); });
  if (const std::string list = listUnsupportedSettings(config); !list.empty()) {
    throw InputError(
        "spec.model.weights: {} describes a model that gpt2 does not implement: {}. Train it with "
        "PyTorch, through spec.command",
        file.string(), list);
  }
  checkHeadCount(config, file, model.heads);
  const auto readTokenId = [&](const char* key) {
    const Json id = config.value(key, Json());
    return id.is_number_unsigned() && id < model.vocabulary ? std::optional(id.get<size_t>())
                                                            : std::nullopt;
  };
  model.bosTokenId = readTokenId("bos_token_id");
  model.eosTokenId = readTokenId("eos_token_id");
}

}  // namespace lockstep
