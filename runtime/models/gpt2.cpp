#include "models/gpt2.h"

#include <cmath>

#include <nlohmann/json.hpp>

#include "base/error.h"

namespace lockstep {

Network Gpt2::makeNetwork() const {
  constexpr float kStddev = 0.02F;
  const float residualStddev = kStddev / std::sqrt(2 * static_cast<float>(layers));

  Network model({context});
  const Shape hidden{context, width};
  model.add("transformer", "embedding",
            makeEmbedding(context,
                          {.name = "wte.weight", .shape = {vocabulary, width}, .stddev = kStddev},
                          {.name = "wpe.weight", .shape = {positions, width}, .stddev = kStddev}));
  for (size_t block = 0; block < layers; ++block) {
    const auto add = [&](std::string_view name, const std::string& type, LayerPointer layer) {
      model.add(fmt::format("transformer.h.{}.{}", block, name), type, std::move(layer));
    };
    model.addResidual([&] {
      add("ln_1", "layerNorm", makeLayerNorm(hidden));
      add("attn.c_attn", "linear", makeProjection(hidden, 3 * width, kStddev));
      add("attn", "attention", makeCausalAttention(model.outputShape(), heads));
      add("attn.c_proj", "linear", makeProjection(hidden, width, residualStddev));
    });
    model.addResidual([&] {
      add("ln_2", "layerNorm", makeLayerNorm(hidden));
      add("mlp.c_fc", "linear", makeProjection(hidden, 4 * width, kStddev));
      add("mlp.act", "gelu", makeActivation(model.outputShape(), Activation::GeluTanh));
      add("mlp.c_proj", "linear", makeProjection(model.outputShape(), width, residualStddev));
    });
  }
  model.add("transformer.ln_f", "layerNorm", makeLayerNorm(hidden));
  model.add("lm_head", "linear", makeTiedHead(hidden, vocabulary, "transformer.wte.weight"));
  return model;
}

std::string Gpt2::makeConfigJson() const {
  constexpr size_t kEndOfText = 50256;
  const nlohmann::json end = vocabulary > kEndOfText ? nlohmann::json(kEndOfText) : nullptr;
  const auto toJson = [&](std::optional<size_t> id) { return id ? nlohmann::json(*id) : end; };
  const nlohmann::json settings{{"model_type", "gpt2"},
                                {"architectures", {"GPT2LMHeadModel"}},
                                {"n_layer", layers},
                                {"n_head", heads},
                                {"n_embd", width},
                                {"n_positions", positions},
                                {"vocab_size", vocabulary},
                                {"attn_pdrop", 0.0},
                                {"embd_pdrop", 0.0},
                                {"resid_pdrop", 0.0},
                                {"bos_token_id", toJson(bosTokenId)},
                                {"eos_token_id", toJson(eosTokenId)}};
  return settings.dump(2) + "\n";
}

size_t adaptGpt2Weights(SafetensorsFile& file) {
  file.rename([](const std::string& name) -> std::string {
    const bool isMask = name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias");
    if (isMask) return "";
    const bool hasPrefix = name.starts_with("transformer.") || name.starts_with("lm_head.");
    return hasPrefix ? name : "transformer." + name;
  });
  file.mergeTiedWeights("lm_head.weight", "transformer.wte.weight");
  const Shape positions = file.getShape("transformer.wpe.weight");
  return positions.empty() ? 0 : positions.front();
}

}  // namespace lockstep
