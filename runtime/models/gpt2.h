#pragma once

#include "nn/network.h"

// GPT-2, with the parameter names and layouts of Hugging Face's GPT2LMHeadModel.
namespace lockstep {

struct Gpt2 {
  size_t layers;
  size_t heads;
  size_t width;
  size_t context;
  size_t vocabulary;
  size_t positions;  // The number of position embeddings; may exceed `context` if pretrained.
  // These default to GPT-2's end-of-text token, if the vocabulary has it.
  std::optional<size_t> bosTokenId;
  std::optional<size_t> eosTokenId;

  Network makeNetwork() const;
  // Returns the config.json that `transformers` needs beside the weights.
  std::string makeConfigJson() const;
};

// Renames the tensors of a pretrained file to the network's names, and drops its attention mask
// tensors. Returns the number of position embeddings, or 0 if the file has none.
size_t adaptGpt2Weights(SafetensorsFile& file);

}  // namespace lockstep
