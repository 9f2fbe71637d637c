#include "train/predictor.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/machine.h"
#include "nn/executor.h"
#include "ops/portable/kernel_call.h"
#include "protocol/file_names.h"
#include "train/sources.h"

namespace lockstep {
namespace {

ModelMetadata readMetadata(const SafetensorsFile& file, const Path& path) {
  return withContext(path.string(), [&] {
    if (!file.getShape("transformer.wte.weight").empty()) {
      throw InputError(
          "language models are not supported; to generate text, load the model's directory with "
          "Hugging Face `transformers`");
    }
    if (!file.metadata().contains(kModelMetadataKey)) {
      throw InputError("the file has weights but no model metadata (the safetensors key '{}')",
                       kModelMetadataKey);
    }
    return ModelMetadata::parse(file.metadata().at(kModelMetadataKey));
  });
}

void softmax(std::span<float> row) {
  const float largest = std::ranges::max(row);
  double total = 0;
  for (float& value : row) total += value = std::exp(value - largest);
  for (float& value : row) value = static_cast<float>(value / total);
}

}  // namespace

Predictor::Predictor(const Path& modelFile)
    : file_(modelFile),
      metadata_(readMetadata(file_, modelFile)),
      loss_(parseLossKind(metadata_.loss)),
      network_(makeNetwork(metadata_.inputShape, metadata_.layers)) {
  file_.checkMatches(network_.getAllDescriptors());
  const size_t outputs = countElements(outputShape());
  const bool isBinary = loss_ == LossKind::BinaryCrossEntropy && outputs == 1;
  const size_t expected = loss_ == LossKind::CrossEntropy ? outputs : 0;
  if (!classes().empty() && classes().size() != (isBinary ? 2 : expected)) {
    throw InputError("{}: its model metadata is inconsistent", modelFile.string());
  }
}

std::span<const std::string> Predictor::classes() const {
  return metadata_.csvEncoding ? metadata_.csvEncoding->classes : std::span<const std::string>();
}

CsvTable Predictor::read(const Path& file, std::span<const std::string> idColumns) const {
  if (metadata_.csvEncoding) {
    const Preprocessing& preprocessing = metadata_.preprocessing;
    return readCsv(file, *metadata_.csvEncoding,
                   {.offsets = preprocessing.isDoublePrecision ? preprocessing.featureStats.means
                                                               : std::span<const double>(),
                    .textColumns = idColumns});
  }
  if (!idColumns.empty()) {
    throw InputError("--id: the model was trained on arrays, which have no named columns");
  }
  const Samples samples{std::make_shared<Array>(readArray(file)), nullptr, file};
  const Shape& arrayShape = samples.inputs->shape;
  if (arrayShape.empty() || countElements(arrayShape) == 0 ||
      !isReshapeOf(getSampleShape(arrayShape), metadata_.inputShape)) {
    throw InputError("{} has shape {}; expected a batch dimension followed by the sample shape {}",
                     file.string(), formatShape(arrayShape), formatShape(metadata_.inputShape));
  }
  checkInputs(samples, metadata_.preprocessing.scale);
  return {samples};
}

void Predictor::predict(const Samples& samples, const std::function<void(TensorView)>& consume) {
  // A batch of this size is large enough for GEMMs to run at full speed, and fits in the CPU cache.
  constexpr size_t kBatchBytes = size_t{16} << 20;
  const size_t count = samples.inputs->shape.front();
  const size_t capacity = std::min(
      count,
      std::clamp<size_t>(kBatchBytes / Executor::getMemoryBytes(network_, {network_.allNodes(), 1},
                                                                /*isOnGpu=*/false),
                         1, 1024));
  device_->setThreadCount(getUsableCoreCount());
  const DeviceArray<float> weights(*device_, network_.flatSize() + network_.runningStatsSize());
  file_.readInto(network_.getAllDescriptors(), weights.span());
  Executor executor(network_, *device_,
                    {.nodes = network_.allNodes(),
                     .capacity = capacity,
                     .weights = weights.data(),
                     .runningStats = weights.data() + network_.flatSize(),
                     .isTraining = false});
  Dataset dataset(*device_, {samples, metadata_.preprocessing, capacity});
  std::vector<size_t> rows;
  for (size_t first = 0; first < count; first += rows.size()) {
    rows.resize(std::min(capacity, count - first));
    std::ranges::iota(rows, first);
    dataset.select(0, rows);
    dataset.gather(0, {0, rows.size()}, executor.getInput(rows.size()), {});
    executor.forward({rows.size()});
    const TensorView output = executor.getOutput(rows.size());
    if (loss_ == LossKind::BinaryCrossEntropy)
      device_->ops().launch(kernels::ActivationForward{{output, output}, Activation::Sigmoid});
    for (size_t row = 0; row < output.rows && loss_ == LossKind::CrossEntropy; ++row) {
      softmax({output.getRow<float>(row), output.columns});
    }
    consume(output);
  }
}

}  // namespace lockstep
