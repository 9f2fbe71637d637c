// Trains a 784-256-128-10 network on Fashion-MNIST for an epoch.

#include <lockstep/lockstep.h>

#include <algorithm>
#include <print>

int main() {
  constexpr size_t kPixels = 784;
  const std::filesystem::path dataDirectory = "/usr/share/datasets/fashion-mnist";
  const auto images =
      lockstep::readFloats(dataDirectory / "train-images-idx3-ubyte.gz", 1.0F / 255);
  const auto labels = lockstep::readFloats(dataDirectory / "train-labels-idx1-ubyte.gz");

  auto group = lockstep::ProcessGroup::fromEnvironment();
  const lockstep::ShardedLoader loader(group, {.samples = labels.size(), .globalBatchSize = 64});
  lockstep::Perceptron network({kPixels, 256, 128, 10}, /*maxSampleCount=*/64);
  lockstep::DistributedDataParallel model(group, network);
  lockstep::AdamW adam(network);
  lockstep::DistributedOptimizer optimizer(model, adam);

  std::array meanLoss{0.0F};
  for (int64_t step = 0; step < loader.stepsPerEpoch(); ++step) {
    // `samples` holds this rank's sample indices, and `share` is their fraction of the batch.
    const auto [samples, share] = loader.shardOf(step);
    std::vector<float> inputs;
    std::vector<float> targets;
    for (const size_t sample : samples) {
      inputs.append_range(std::span(images).subspan(sample * kPixels, kPixels));
      targets.push_back(labels[sample]);
    }
    model.forward(inputs);
    meanLoss[0] += model->backward(targets) * share / static_cast<float>(loader.stepsPerEpoch());
    optimizer.step(share);
  }

  group.allReduce(meanLoss);
  const lockstep::Statistics sent = group.totalStatistics();
  if (group.isFirst()) std::println("loss {:.4f}, {} bytes sent", meanLoss[0], sent.bytesSent);
}
