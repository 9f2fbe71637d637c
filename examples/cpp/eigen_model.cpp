// Trains a custom model with a custom optimizer: least-squares regression in Eigen.

#include <lockstep/lockstep.h>

#include <print>

#include <Eigen/Core>

namespace {

struct Regression {
  std::vector<lockstep::ParameterView> parameters() {
    return {{{weights.data(), kFeatures}, {gradient.data(), kFeatures}}};
  }

  Eigen::VectorXf forward(const Eigen::MatrixXf& inputs) const { return inputs * weights; }

  void backward(const Eigen::MatrixXf& inputs, const Eigen::VectorXf& errors) {
    gradient += inputs.transpose() * errors / static_cast<float>(inputs.rows());
  }

  static constexpr size_t kFeatures = 8;
  Eigen::VectorXf weights = Eigen::VectorXf::Zero(kFeatures);
  Eigen::VectorXf gradient = Eigen::VectorXf::Zero(kFeatures);
};

struct GradientDescent {
  void step() const { model->weights -= 0.5F * model->gradient; }
  void zeroGradients() const { model->gradient.setZero(); }

  Regression* model;
};

}  // namespace

int main() {
  constexpr size_t kSamples = 1000;
  const Eigen::MatrixXf inputs = Eigen::MatrixXf::Random(kSamples, Regression::kFeatures);
  const Eigen::VectorXf trueWeights = Eigen::VectorXf::LinSpaced(Regression::kFeatures, -1, 1);

  auto group = lockstep::ProcessGroup::fromEnvironment();
  const lockstep::ShardedLoader loader(group, {.samples = kSamples, .globalBatchSize = 50});
  Regression regression;
  lockstep::DistributedDataParallel model(group, regression);
  GradientDescent sgd{&regression};
  lockstep::DistributedOptimizer optimizer(model, sgd);

  while (optimizer.steps() < 100) {
    // `samples` holds this rank's sample indices, and `share` is their fraction of the batch.
    const auto [samples, share] = loader.shardOf(optimizer.steps());
    const Eigen::MatrixXf batch = inputs(samples, Eigen::all);
    optimizer.zeroGradients();
    model->backward(batch, model.forward(batch) - batch * trueWeights);
    optimizer.step(share);
  }
  if (group.isFirst()) std::println("error {:.6f}", (regression.weights - trueWeights).norm());
}
