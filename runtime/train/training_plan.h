#pragma once

#include "models/gpt2.h"
#include "optim/optimizer.h"
#include "strategies/training_task.h"
#include "train/model_metadata.h"
#include "train/sources.h"

namespace lockstep {

// The network, data layout and optimizer settings, derived from a spec and the headers of its input
// files. Only a CSV file is read in full.
struct TrainingPlan {
  // Throws an InputError that names the field or file at fault.
  explicit TrainingPlan(const JobSpec& spec, const StoredPreprocessing& stored = {});

  // Returns the maximum number of samples that a worker computes at once.
  size_t getMicroBatchCapacity(const JobSpec& spec) const;
  IndexRange getStageNodes(ShardSpec shard) const;
  StateLayout getStateLayout(ShardSpec shard) const;
  std::vector<TensorDescriptor> stateDescriptors() const;

  // Returns the device memory for the largest shard of the model, its optimizer state and its
  // micro-batches, when all of the job's workers are present. It excludes the datasets.
  double getDeviceBytes(const JobSpec& spec) const;
  // Returns the host memory of one worker, under the same conditions.
  double getHostBytes(const JobSpec& spec) const;
  // Throws an InputError unless `workers` workers fit into this machine's memory.
  void checkFitsHostMemory(const JobSpec& spec, int workers) const;
  void checkFitsGpuMemory(const JobSpec& spec, size_t freeBytes) const;

  LossKind loss;
  DataSources sources;
  std::optional<SafetensorsFile> initialWeights;  // Its tensors have the network's names.
  std::optional<Gpt2> gpt2;
  Network network;
  DType dtype;  // The type of the activations.
  bool hasOuterMomentum;
  size_t targetsPerSample = 0;
  OptimizerConfig optimizerConfig;
  SampleOrder order;
  size_t validationSampleCount = 0;
};

}  // namespace lockstep
