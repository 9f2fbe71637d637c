#include "data/dataset.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"

namespace lockstep {
namespace {

template <typename Accept>
void checkAllValues(const Path& file, const Array& array, const std::string& requirement,
                    const Accept& accept) {
  visitDType(array.values.type, [&]<typename T>(T) {
    const std::span values(reinterpret_cast<const T*>(array.values.data), array.values.count);
    const auto bad = std::ranges::find_if_not(values, accept);
    if (bad == values.end()) return;
    const size_t width = values.size() / array.shape.front();
    const auto index = static_cast<size_t>(bad - values.begin());
    throw InputError("{}: sample {} (counting from 0) holds {}{}; {}", file.string(), index / width,
                     std::isnan(*bad) ? "NaN" : fmt::format("{}", +*bad),
                     width > 1 ? fmt::format(" at position {}", index % width) : "", requirement);
  });
}

void checkFinite(const Path& file, const Array& array, float scale) {
  if (array.values.type != DType::F32 && array.values.type != DType::F64) return;
  checkAllValues(file, array, "every value must be a finite 32-bit float",
                 [scale](auto value) { return std::isfinite(static_cast<float>(value) * scale); });
}

auto isIndexBelow(size_t count) {
  return [end = static_cast<double>(count)](double value) {
    return value >= 0 && value < end && value == std::floor(value);
  };
}

// The kernels convert each input to fp32 before they subtract its mean. Returns true if that would
// lose two or more significant digits of the difference, so the host must subtract it in fp64.
bool needsHostCentering(const DatasetOptions& source) {
  constexpr double kMaxMeanInStddevs = 100;
  const DType type = source.samples.inputs->values.type;
  if (!source.preprocessing.isDoublePrecision || type == DType::F32 || getElementSize(type) < 4) {
    return false;
  }
  const auto& [means, stddevs] = source.preprocessing.featureStats;
  for (size_t i = 0; i < means.size(); ++i) {
    if (std::abs(means[i]) > kMaxMeanInStddevs * stddevs[i]) return true;
  }
  return false;
}

}  // namespace

void checkTokens(const Samples& sequences, size_t vocabulary) {
  const Array& all = *sequences.inputs->base;
  if (all.values.type == DType::U8 && vocabulary >= 256) return;
  const Array flattened{{1, all.values.count}, all.values};
  checkAllValues(sequences.inputsFile, flattened,
                 fmt::format("with a vocabulary of {}, tokens are integers from 0 to {}",
                             vocabulary, vocabulary - 1),
                 isIndexBelow(vocabulary));
}

void checkInputs(const Samples& samples, float scale) {
  checkFinite(samples.inputsFile, *samples.inputs, scale);
}

void checkLabels(const Samples& samples, LossKind loss, size_t outputs) {
  const Path& file = samples.labelsFile;
  const Array& labels = *samples.labels;
  if (loss == LossKind::MeanSquaredError) return checkFinite(file, labels, 1);
  if (loss == LossKind::BinaryCrossEntropy) {
    return checkAllValues(file, labels, "binaryCrossEntropy needs labels from 0 to 1",
                          [](double label) { return label >= 0 && label <= 1; });
  }
  checkAllValues(
      file, labels,
      fmt::format("the label is out of range: the model has {} outputs, so labels must be "
                  "integers from 0 to {}",
                  outputs, outputs - 1),
      isIndexBelow(outputs));
}

FeatureStats computeFeatureStats(const Samples& samples, const ValidationSplit& split) {
  const Array& inputs = *samples.inputs;
  // The sums are relative to each feature's first value, which avoids catastrophic cancellation.
  struct Sums {
    double origin = NAN;
    double count = 0;
    double values = 0;
    double squares = 0;
  };
  std::vector<Sums> features(inputs.values.count / inputs.shape.front());
  visitDType(inputs.values.type, [&]<typename T>(T) {
    for (size_t index = 0; index < split.trainCount(); ++index) {
      const T* next = reinterpret_cast<const T*>(inputs.values.data) +
                      split.getTrainRow(index) * features.size();
      for (Sums& sums : features) {
        const auto value = static_cast<double>(*next++);
        if (std::isnan(value)) continue;
        if (sums.count++ == 0) sums.origin = value;
        sums.values += value - sums.origin;
        sums.squares += (value - sums.origin) * (value - sums.origin);
      }
    }
  });
  FeatureStats featureStats;
  for (const Sums& sums : features) {
    const double shift = sums.values / sums.count;
    const auto stddev = static_cast<float>(std::sqrt(sums.squares / sums.count - shift * shift));
    const double offset = samples.getOffset(featureStats.means.size());
    featureStats.means.push_back(sums.count == 0 ? 0 : offset + sums.origin + shift);
    featureStats.stddevs.push_back(std::isnormal(stddev) ? stddev : 1);
  }
  return featureStats;
}

Dataset::Source::Source(std::shared_ptr<const Array> from)
    : array(std::move(from)),
      hostValues(array == nullptr ? TypedSpan() : array->values),
      rowBytes(array == nullptr ? 0 : hostValues.bytes().size() / array->shape.front()),
      kernelValues(hostValues) {}

Dataset::Dataset(Device& device, const DatasetOptions& source)
    : device_(device),
      scale_(source.preprocessing.scale),
      standardizations_(device, source.preprocessing.featureStats.means.size()),
      maxBatchSize_(source.maxBatchSize),
      inputs_(source.samples.inputs),
      labels_(source.samples.labels),
      hostMeans_(needsHostCentering(source) ? source.preprocessing.featureStats.means
                                            : std::vector<double>()),
      staysOnHost_(!hostMeans_.empty() ||
                   (device.accelerator() != nullptr &&
                    inputs_.hostValues.bytes().size() + labels_.hostValues.bytes().size() >
                        source.maxDeviceBytes)),
      rows_(device, device.slotCount() * maxBatchSize_) {
  const auto& [means, stddevs] = source.preprocessing.featureStats;
  std::vector<Standardization> standardizations(means.size());
  for (size_t i = 0; i < means.size(); ++i) {
    const double offset = hostMeans_.empty() ? source.samples.getOffset(i) : hostMeans_[i];
    standardizations[i] = {static_cast<float>(means[i] - offset), 1 / stddevs[i]};
  }
  if (!standardizations.empty())
    device.copyToDevice(std::as_bytes(std::span(standardizations)), standardizations_.data());
  if (device.accelerator() == nullptr && !staysOnHost_) return;
  allocateCopy(inputs_, hostMeans_.empty() ? inputs_.hostValues.type : DType::F32);
  if (labels_.array != nullptr) allocateCopy(labels_, labels_.hostValues.type);
}

void Dataset::allocateCopy(Source& source, DType type) {
  const size_t width = source.rowBytes / getElementSize(source.hostValues.type);
  const size_t count = staysOnHost_ ? rows_.span().size() * width : source.hostValues.count;
  const size_t bytes = count * getElementSize(type);
  source.copy = staysOnHost_ ? device_.allocatePinned(bytes) : device_.allocate(bytes);
  source.kernelValues = {source.copy.get(), count, type};
  if (!staysOnHost_) device_.copyToDevice(source.hostValues.bytes(), source.copy.get());
}

void Dataset::stageCenteredInputs(size_t sample, size_t row) {
  const size_t width = hostMeans_.size();
  float* to = reinterpret_cast<float*>(inputs_.copy.get()) + row * width;
  visitDType(inputs_.hostValues.type, [&]<typename T>(T) {
    const T* from = reinterpret_cast<const T*>(inputs_.hostValues.data) + sample * width;
    for (size_t i = 0; i < width; ++i) {
      to[i] = static_cast<float>(static_cast<double>(from[i]) - hostMeans_[i]);
    }
  });
}

void Dataset::select(size_t slot, std::span<const size_t> samples) {
  ensure(samples.size() <= maxBatchSize_, "samples.size() does not exceed maxBatchSize");
  size_t row = slot * maxBatchSize_;
  for (const size_t sample : samples) {
    rows_[row] = staysOnHost_ ? row : sample;
    if (staysOnHost_) {
      const auto stageRow = [&](const Source& source) {
        std::copy_n(source.hostValues.data + sample * source.rowBytes, source.rowBytes,
                    source.copy.get() + row * source.rowBytes);
      };
      hostMeans_.empty() ? stageRow(inputs_) : stageCenteredInputs(sample, row);
      stageRow(labels_);
    }
    ++row;
  }
}

void Dataset::gather(size_t slot, IndexRange positions, TensorView inputs,
                     TensorView targets) const {
  const Standardization* standardizations =
      standardizations_.span().empty() ? nullptr : standardizations_.data();
  device_.ops().gatherRows(
      rows_.span().subspan(slot * maxBatchSize_ + positions.begin, positions.size()),
      {{{inputs_.kernelValues, scale_, inputs, standardizations},
        {labels_.kernelValues, 1, targets}}});
}

}  // namespace lockstep
