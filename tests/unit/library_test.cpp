#include <sstream>

#include "base/machine.h"
#include "lockstep/lockstep.h"
#include "support/values.h"
#include "support/workers.h"

namespace lockstep {
namespace {

class Library : public GroupTest {
 protected:
  static void runInGroup(const std::function<void(ProcessGroup&, const TestWorker&)>& body) {
    const int port = findFreePort("127.0.0.1");
    runOnEachWorker([&](const TestWorker& worker) {
      ProcessGroup group({.rank = worker.rank, .size = worker.size, .port = port});
      body(group, worker);
    });
  }
};

// A model with one small and one large tensor, which also acts as an SGD optimizer.
struct TwoTensorModel {
  explicit TwoTensorModel(int rank) : values(20'003, static_cast<float>(rank)), gradient(values) {}

  std::vector<ParameterView> parameters() {
    return {{std::span(values).first(3), std::span(gradient).first(3)},
            {std::span(values).subspan(3), std::span(gradient).subspan(3)}};
  }
  void step() {
    for (size_t i = 0; i < values.size(); ++i) values[i] -= gradient[i];
  }

  std::vector<float> values;
  std::vector<float> gradient;
};

TEST_P(Library, SupportsCollectivesOnAnyNumericType) {
  runInGroup([](ProcessGroup& group, const TestWorker& worker) {
    EXPECT_EQ(group.isFirst(), worker.rank == 0);
    std::vector<long long> perRank(static_cast<size_t>(worker.size), worker.rank);
    group.allGather(perRank);
    EXPECT_EQ(perRank.back(), worker.size - 1);
    group.reduceScatter(perRank);
    EXPECT_EQ(perRank[worker.rank], worker.rank * worker.size);
    std::array<double, 1> values{static_cast<double>(worker.rank)};
    group.allReduce(values, ReduceOp::Max);
    EXPECT_EQ(values[0], worker.size - 1);
    EXPECT_THROW(group.broadcast(values, worker.size), std::invalid_argument);
    EXPECT_THROW(group.send(values, worker.rank), std::invalid_argument);
    EXPECT_EQ(group.totalStatistics().operations, worker.size > 1 ? 3 * worker.size : 0);
  });
}

TEST_P(Library, KeepsReplicasInSyncForAnyPeriod) {
  runInGroup([](ProcessGroup& group, const TestWorker& worker) {
    TwoTensorModel tensors(worker.rank);
    DistributedDataParallel model(group, tensors);
    DistributedOptimizer optimizer(model, tensors);
    const float mean = static_cast<float>(worker.size + 1) / 2;
    const auto expectAfterStep = [&](float expected) {
      std::ranges::fill(tensors.gradient, static_cast<float>(worker.rank + 1));
      optimizer.step();
      EXPECT_TRUE(areClose(tensors.values, std::vector(tensors.values.size(), expected), 1e-5F));
    };
    expectAfterStep(-mean);
    optimizer.setPeriod(2);
    expectAfterStep(-mean - static_cast<float>(worker.rank + 1));
    expectAfterStep(-3 * mean);
    optimizer.setPeriod(1);
    expectAfterStep(-4 * mean);
    EXPECT_EQ(optimizer.steps(), 4);
    optimizer.resetSteps();
    EXPECT_EQ(optimizer.steps(), 0);
  });
}

TEST_P(Library, OptimizerResumesFromSavedState) {
  runInGroup([](ProcessGroup& group, const TestWorker& worker) {
    Perceptron network({4, 5, 2}, 1);
    DistributedDataParallel model(group, network);
    const std::span<float> weights = network.parameters().front().values;
    const auto stepWith = [&](auto& optimizer) {
      model.forward(makeRandomFloats(worker.rank, 4));
      model->backward(std::array{1.0F});
      optimizer.step();
      return std::vector(weights.begin(), weights.end());
    };
    AdamW adam(network, 0.25);
    DistributedOptimizer first(model, adam);
    const std::vector<float> saved = stepWith(first);
    std::stringstream file;
    first.save(file);
    const std::vector<float> expected = stepWith(first);

    std::ranges::copy(saved, weights.begin());
    AdamW other(network);
    DistributedOptimizer second(model, other);
    std::stringstream truncated(file.str().substr(0, 100));
    EXPECT_THROW(second.load(truncated), std::runtime_error);
    second.load(file);
    EXPECT_EQ(second.learningRate(), 0.25);
    EXPECT_EQ(stepWith(second), expected);
    EXPECT_EQ(second.steps(), 2);
  });
}

TEST(PerceptronLabels, MustBeIntegers) {
  Perceptron network({2, 3}, 1, 0);
  network.forward(std::array{1.0F, 2.0F});
  EXPECT_THROW(network.backward(std::array{1.5F}), std::invalid_argument);
  EXPECT_NO_THROW(network.backward(std::array{2.0F}));
}

TEST_P(Library, QueueAveragesUnderAnyTimingAndLimitsInFlight) {
  runInGroup([](ProcessGroup& group, const TestWorker& worker) {
    GradientQueue queue(group, 3);
    auto gradients = tabulate(
        200, [&](size_t i) { return std::vector(1 + i, static_cast<float>(worker.rank * 2)); });
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (makeSmallInteger(worker.rank, i) < 3) std::this_thread::sleep_for(200us);
      queue.submit(gradients[i], makeSmallInteger(0, i));
      EXPECT_LE(queue.inFlight(), 3);
      if (i % 50 == 0) group.barrier();
    }
    EXPECT_TRUE(queue.waitForAll());
    for (const auto& values : gradients) {
      EXPECT_EQ(values, std::vector(values.size(), static_cast<float>(worker.size - 1)));
    }
    EXPECT_GE(group.statistics().operations, gradients.size());
  });
}

TEST_P(Library, QueueRunsHighestPriorityFirstAndWaitTimesOut) {
  if (std::get<int>(GetParam()) == 1) GTEST_SKIP() << "the test requires at least 2 ranks";
  runInGroup([](ProcessGroup& group, const TestWorker& worker) {
    GradientQueue queue(group);
    std::array<std::array<float, 1>, 4> gradients{};
    if (worker.rank > 0) worker.waitForEvent("submitted", 0);
    const auto first = queue.submit(gradients[0], 9);
    const auto low = queue.submit(gradients[1], 1);
    const auto high = queue.submit(gradients[2], 5);
    if (worker.rank == 0) {
      queue.submit(gradients[3], 3);
      EXPECT_FALSE(queue.wait(first, 20ms));
      worker.signalEvent("submitted");
    }
    // The other ranks have not submitted the priority-3 gradient, which blocks the priority-1 one.
    EXPECT_TRUE(queue.wait(high));
    EXPECT_FALSE(queue.wait(low, 20ms));
    worker.waitForAll("waited");
    if (worker.rank > 0) queue.submit(gradients[3], 3);
    EXPECT_TRUE(queue.waitForAll());
  });
}

TEST_P(Library, PeerFailureFailsTheGroupAndQueue) {
  if (std::get<int>(GetParam()) == 1) GTEST_SKIP() << "the test requires at least 2 ranks";
  runInGroup([](ProcessGroup& group, const TestWorker& worker) {
    GradientQueue queue(group);
    worker.waitForAll("made");
    if (worker.isLast()) worker.die();
    std::array<float, 1> gradient{};
    EXPECT_THROW(queue.wait(queue.submit(gradient)), std::runtime_error);
    EXPECT_THROW(group.barrier(), std::runtime_error);
  });
}

TEST_P(Library, LoaderYieldsEachSampleOncePerEpoch) {
  runInGroup([](ProcessGroup& group, const TestWorker& /*worker*/) {
    const ShardedLoader loader(group, {.samples = 23, .globalBatchSize = 7});
    std::vector<int> seen(23);
    std::array<float, 1> shares{};
    for (int64_t step = 0; step < loader.stepsPerEpoch(); ++step) {
      for (const size_t sample : loader.shardOf(step).samples) ++seen.at(sample);
      shares[0] += loader.shardOf(step).share;
    }
    group.allReduce(seen);
    group.allReduce(shares);
    EXPECT_EQ(seen, std::vector(23, 1));
    EXPECT_FLOAT_EQ(shares[0], 4);
  });
}

INSTANTIATE_TEST_SUITE_P(, Library, GroupTest::combineConfigs({1, 3}, {TestSetup::Shm}),
                         GroupTest::getConfigName);

}  // namespace
}  // namespace lockstep
