#pragma once

#include <functional>

#include "train/model_metadata.h"

namespace lockstep {

// Runs inference with a trained model on the CPU. Errors are InputErrors that name the file.
class Predictor {
 public:
  explicit Predictor(const Path& modelFile);

  LossKind loss() const { return loss_; }
  const Shape& outputShape() const { return network_.outputShape(); }
  // Returns the class names, which are empty unless the labels were text in a CSV file.
  std::span<const std::string> classes() const;

  // Reads a CSV file if the model was trained on one, and otherwise an array. The CSV columns named
  // `idColumns` are also returned as text.
  CsvTable read(const Path& file, std::span<const std::string> idColumns) const;
  // Calls `consume` with each F32 batch of probabilities or, with mse, of the model's outputs.
  void predict(const Samples& samples, const std::function<void(TensorView)>& consume);

 private:
  SafetensorsFile file_;
  ModelMetadata metadata_;
  LossKind loss_;
  Network network_;
  std::unique_ptr<Device> device_ = openCpuDevice();
};

}  // namespace lockstep
