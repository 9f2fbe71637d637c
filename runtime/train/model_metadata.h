#pragma once

#include "data/csv_encoder.h"
#include "nn/network.h"
#include "spec/job_spec.h"

namespace lockstep {

// Everything besides the weights that inference needs. It is stored in the model file, in the
// format of docs/output.md.
struct ModelMetadata {
  // Throws an InputError if `text` is corrupt, inconsistent or of another format version.
  static ModelMetadata parse(const std::string& text);
  std::string serialize() const;

  Shape inputShape;
  std::vector<LayerSpec> layers;
  std::string loss;
  Preprocessing preprocessing;
  std::optional<CsvEncoding> csvEncoding;
};

// Both throw an InputError for an unsupported loss or an invalid layer.
LossKind parseLossKind(const std::string& name);
Network makeNetwork(const Shape& input, const std::vector<LayerSpec>& layers);

}  // namespace lockstep
