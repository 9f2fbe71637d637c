#include <algorithm>
#include <ranges>

#include "base/log.h"
#include "cli/commands.h"
#include "spec/manifest.h"
#include "spec/spec_validation.h"
#include "train/training_plan.h"

namespace lockstep {

namespace {

void printSyncSettings(const JobSpec& spec, const Network& network) {
  const SyncSpec& sync = spec.sync;
  fmt::print(
      "Sync:        {}backend {}, strategy {}, bucketSizeMb {}, overlap {}, compression {}\n",
      sync.preset.empty() ? "" : sync.preset + " resolves to ", sync.backend, sync.strategyName(),
      sync.bucketSizeMb, sync.overlap, sync.codecName());
  if (spec.pipelineStages == 1) return;
  std::string firstLayers;
  for (const IndexRange stage :
       network.partitionIntoStages(std::min(spec.pipelineStages, spec.workers()))) {
    const auto named = std::ranges::find_if_not(network.nodes() | std::views::drop(stage.begin),
                                                &std::string::empty, &Network::Node::name);
    firstLayers += " " + named->name;
  }
  fmt::print("Stages:      begin at the layers{}\n", firstLayers);
}

void printGuarantees(const JobSpec& spec) {
  fmt::print("Training:    {}\n", describeWorkerCountInvariance(spec));
  fmt::print("Lost worker: costs {}\n", describeWorkerFailureCost(spec));
}

}  // namespace

int validateJob(const ManifestArguments& arguments) {
  const Manifest manifest = Manifest::load(arguments.file, arguments.settings);
  const JobSpec& spec = manifest.spec();
  if (spec.isCommand()) {
    fmt::print("{} is valid.\n\nProcesses:   {}, in {}\n", manifest.name(), spec.workers(),
               spec.workingDir);
    printGuarantees(spec);
    return 0;
  }
  const TrainingPlan plan(spec);
  plan.checkFitsHostMemory(spec, getWorkersPerHost(spec));

  size_t nameWidth = 0;
  for (const Network::Node& node : plan.network.nodes()) {
    nameWidth = std::max(nameWidth, node.name.size());
  }
  const auto printRow = [&](std::string_view name, std::string_view type, std::string_view output,
                            const auto& parameters) {
    fmt::print("  {:<{}}  {:<10} {:<16} {:>10}\n", name, nameWidth, type, output, parameters);
  };
  fmt::print("{} is valid.\n\n", manifest.name());
  printRow("", "layer", "output", "parameters");
  printRow("", "input", formatShape(plan.network.inputShape()), "");
  for (const Network::Node& node : plan.network.nodes()) {
    const LayerInfo& layer = node.layer->info();
    size_t parameterCount = 0;
    for (const Parameter& parameter : layer.parameters) {
      if (parameter.aliasOf.empty()) parameterCount += countElements(parameter.shape);
    }
    if (!node.name.empty())
      printRow(node.name, node.type, formatShape(layer.output), parameterCount);
  }

  fmt::print("\nParameters:  {}\n", plan.network.countParameters());
  fmt::print("Memory:      {} per worker at most, besides the data\n",
             formatBytes(plan.getHostBytes(spec)));
  if (spec.usesGpus()) {
    fmt::print("GPU memory:  {} per worker, plus the dataset if it fits in GPU memory\n",
               formatBytes(plan.getDeviceBytes(spec)));
  }
  fmt::print("Samples:     {} to train on, {} to validate on\n", plan.order.samples,
             plan.validationSampleCount);
  if (const size_t dropped = plan.sources.droppedRows(); dropped > 0) {
    fmt::print("Dropped:     {} rows with an empty field\n", dropped);
  }
  fmt::print("Steps:       {}, with {} in an epoch\n",
             spec.training.totalSteps(plan.order.stepsPerEpoch()), plan.order.stepsPerEpoch());
  if (!spec.resumeFrom.empty()) {
    fmt::print("Resumes:     from job {}; its checkpoint is not validated until job creation\n",
               spec.resumeFrom);
  }
  printSyncSettings(spec, plan.network);
  printGuarantees(spec);
  return 0;
}

}  // namespace lockstep
