#pragma once

#include <span>

#include "data/sample_order.h"
#include "formats/array.h"
#include "ops/ops.h"

namespace lockstep {

// In both arrays, the first dimension is the sample index.
struct Samples {
  std::shared_ptr<const Array> inputs;
  std::shared_ptr<const Array> labels;
  Path inputsFile;
  Path labelsFile;
  size_t droppedRows = 0;  // The CSV rows that were dropped for a missing value.
  // If not empty, `inputs` stores feature i as value - offsets[i], so that large values with a
  // small variance stay precise in fp32. Only standardization compensates for the offsets, so it
  // is then required.
  std::vector<double> offsets;
  std::vector<std::string> warnings;

  double getOffset(size_t feature) const { return offsets.empty() ? 0 : offsets[feature]; }
};

// These functions check every value, and throw an InputError that names the first invalid sample.
void checkInputs(const Samples& samples, float scale);
// `outputs` is the number of the model's outputs per sample.
void checkLabels(const Samples& samples, LossKind loss, size_t outputs);

void checkTokens(const Samples& sequences, size_t vocabulary);

struct FeatureStats {
  std::vector<double> means;
  std::vector<float> stddevs;
};

// Returns the mean and standard deviation of each feature over the training rows, ignoring NaN.
FeatureStats computeFeatureStats(const Samples& samples, const ValidationSplit& split);

// The transformation that is applied to each input before the first layer.
struct Preprocessing {
  float scale = 1;
  FeatureStats featureStats;  // If not empty, features are standardized instead of scaled.
  // If false, inputs are rounded to fp32 before they are standardized, for compatibility with
  // older checkpoints.
  bool isDoublePrecision = true;
};

struct DatasetOptions {
  Samples samples;  // Labels are optional.
  Preprocessing preprocessing;
  size_t maxBatchSize = 0;    // The maximum number of samples in one slot.
  size_t maxDeviceBytes = 0;  // A larger dataset stays on the host.
};

// Holds samples in the dtype of their files, and converts one batch at a time. A slot holds the
// batch of one in-flight step; see Device::slotCount.
class Dataset {
 public:
  Dataset(Device& device, const DatasetOptions& source);

  // Assigns the sample indices `samples` to `slot`. It runs on the host, while the device processes
  // the other slots.
  void select(size_t slot, std::span<const size_t> samples);
  // Enqueues a copy of the index range `positions` of the slot's batch into `inputs` and `targets`.
  void gather(size_t slot, IndexRange positions, TensorView inputs, TensorView targets) const;

 private:
  struct Source {
    explicit Source(std::shared_ptr<const Array> from);

    std::shared_ptr<const Array> array;
    TypedSpan hostValues;
    size_t rowBytes;
    Device::Memory copy;  // All rows on the device, or the selected ones in pinned memory.
    TypedSpan kernelValues;
  };

  void allocateCopy(Source& source, DType type);
  void stageCenteredInputs(size_t sample, size_t row);

  Device& device_;
  float scale_;
  DeviceArray<Standardization> standardizations_;
  size_t maxBatchSize_;
  Source inputs_;
  Source labels_;
  // If not empty, select() subtracts these means from the inputs, and converts them to fp32.
  std::vector<double> hostMeans_;
  bool staysOnHost_;
  PinnedArray<size_t> rows_;  // For each slot, the row of each sample in kernelValues.
};

}  // namespace lockstep
