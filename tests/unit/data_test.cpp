#include <limits>
#include <set>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "data/dataset.h"
#include "data/sample_order.h"
#include "support/accelerators.h"
#include "support/array_files.h"
#include "support/error_message.h"
#include "support/temporary_directory.h"
#include "support/values.h"

namespace lockstep {
namespace {

using Indices = std::vector<size_t>;

Indices getSampleIndices(const SampleOrder& order, int64_t stepsDone, IndexRange positions) {
  Indices samples;
  order.getSampleIndices(stepsDone, positions, samples);
  return samples;
}

Indices getBatchIndices(const SampleOrder& order, int64_t stepsDone) {
  return getSampleIndices(order, stepsDone, {0, order.getBatchSize(stepsDone)});
}

SampleOrder generateShuffledOrder() {
  return {.samples = *rc::gen::inRange<size_t>(1, 1200),
          .batchSize = *rc::gen::inRange<size_t>(1, 100),
          .shuffle = true,
          .seed = *rc::gen::arbitrary<uint64_t>()};
}

RC_GTEST_PROP(SampleOrder, EachEpochHasEverySampleOnce, (uint16_t epoch)) {
  const SampleOrder order = generateShuffledOrder();
  Indices seen;
  for (int64_t step = 0; step < order.stepsPerEpoch(); ++step) {
    const Indices batch = getBatchIndices(order, epoch * order.stepsPerEpoch() + step);
    seen.insert(seen.end(), batch.begin(), batch.end());
  }
  std::ranges::sort(seen);
  RC_ASSERT(seen == tabulate(order.samples, [](size_t i) { return i; }));
}

RC_GTEST_PROP(SampleOrder, LocalBatchesFormTheSameGlobalBatchAtAnyWorkerCount, (uint16_t step)) {
  const SampleOrder order = generateShuffledOrder();
  const int workers = *rc::gen::inRange(1, 70);
  Indices joined;
  for (int rank = 0; rank < workers; ++rank) {
    const Indices localBatch =
        getSampleIndices(order, step, getEvenRange(order.getBatchSize(step), rank, workers));
    joined.insert(joined.end(), localBatch.begin(), localBatch.end());
  }
  RC_ASSERT(joined == getBatchIndices(order, step));
}

// A checkpoint stores only its step, so a change to this order alters the data of resumed jobs.
TEST(SampleOrder, NeverChanges) {
  const SampleOrder small{.samples = 7, .batchSize = 7, .shuffle = true, .seed = 0};
  EXPECT_EQ(getBatchIndices(small, 0), (Indices{0, 6, 1, 4, 5, 2, 3}));
  EXPECT_EQ(getBatchIndices(small, 1), (Indices{0, 2, 6, 1, 5, 4, 3}));
  const SampleOrder medium{.samples = 60'000, .batchSize = 64, .shuffle = true, .seed = 1};
  EXPECT_EQ(getSampleIndices(medium, 5000, {10, 14}), (Indices{39846, 15462, 50447, 23272}));
  const SampleOrder large{.samples = 10'000'000'000, .batchSize = 2, .shuffle = true, .seed = 99};
  EXPECT_EQ(getBatchIndices(large, 4'000'000'000), (Indices{7765787293, 6233920980}));
}

TEST(SampleOrder, ReachesEveryPermutationOfASmallDataset) {
  const SampleOrder order{.samples = 4, .batchSize = 4, .shuffle = true};
  std::set<Indices> orders;
  for (int64_t epoch = 0; epoch < 500; ++epoch) orders.insert(getBatchIndices(order, epoch));
  EXPECT_EQ(orders.size(), 24);
}

TEST(SampleOrder, EndsAnEpochWithAShortBatchUnlessThatIsDropped) {
  SampleOrder order{.samples = 7, .batchSize = 3};
  EXPECT_EQ(getBatchIndices(order, 1), (Indices{3, 4, 5}));
  EXPECT_EQ(getBatchIndices(order, 2), (Indices{6}));
  EXPECT_EQ(getBatchIndices(order, 3), (Indices{0, 1, 2}));
  order.dropLast = true;
  EXPECT_EQ(order.stepsPerEpoch(), 2);
  EXPECT_EQ(getBatchIndices(order, 2), (Indices{0, 1, 2}));
}

RC_GTEST_PROP(ValidationSplit, PartitionsTheRowsAndKeepsTheirOrder, ()) {
  const auto rows = *rc::gen::inRange<size_t>(1, 500);
  const ValidationSplit holdOut(rows, *rc::gen::inRange(0, 100) / 100.0);
  const Indices trainRows =
      tabulate(holdOut.trainCount(), [&](size_t i) { return holdOut.getTrainRow(i); });
  Indices all =
      tabulate(holdOut.validationCount(), [&](size_t i) { return holdOut.getValidationRow(i); });
  RC_ASSERT(std::ranges::is_sorted(trainRows));
  all.append_range(trainRows);
  std::ranges::sort(all);
  RC_ASSERT(all == tabulate(rows, [](size_t i) { return i; }));
}

TEST(ValidationSplit, NeverChanges) {
  const ValidationSplit holdOut(50, 0.1);
  EXPECT_EQ(
      tabulate(holdOut.validationCount(), [&](size_t i) { return holdOut.getValidationRow(i); }),
      (Indices{4, 17, 27, 38, 45}));
}

// Three samples of two values each, for a model with three outputs.
class Datasets : public testing::Test {
 protected:
  Dataset load(const std::vector<double>& inputs, const std::vector<float>& labels,
               LossKind loss = LossKind::CrossEntropy) const {
    const auto array = [&](const char* name, const std::string& bytes) {
      return std::make_shared<Array>(readArray(directory_.write(name, bytes)));
    };
    const Samples samples{array("x.npy", makeNpyFile("<f8", "3, 2", toByteString(inputs))),
                          array("y.npy", makeNpyFile("<f4", "3,", toByteString(labels))), "x.npy",
                          "y.npy"};
    checkInputs(samples, 0.5);
    checkLabels(samples, loss, 3);
    return {*device_, {samples, {0.5, featureStats_}, 3, deviceByteBudget_}};
  }

  std::string getLabelError(float label, LossKind loss) const {
    return getErrorMessage([&] { load(inputs_, {0, label, 1}, loss); });
  }

  TemporaryDirectory directory_;
  std::unique_ptr<Device> device_ = openCpuDevice();
  size_t deviceByteBudget_ = 0;
  FeatureStats featureStats_;
  std::vector<double> inputs_{2, 4, 6, 8, 10, 12};
};

TEST_F(Datasets, GatherScaledInputsAndPlainLabelsFromHostOrDeviceMemory) {
  // The variants are 0: the CPU; 1: a GPU, with the data on the host; 2: with the data on the GPU.
  for (const int variant : {0, 1, 2}) {
    if (variant > 0) device_ = openAcceleratorUnderTest();
    deviceByteBudget_ = variant == 2 ? 1000 : 0;
    const DeviceArray<float> inputs(*device_, 4);
    const DeviceArray<float> targets(*device_, 2);
    Dataset dataset = load(inputs_, {1, 0, 2});
    const size_t slot = device_->slotCount() - 1;
    dataset.select(slot, Indices{1, 2, 0});
    dataset.gather(slot, {1, 3}, {inputs.data(), DType::F32, 2, 2},
                   {targets.data(), DType::F32, 2, 1});
    if (slot > 0) dataset.select(0, Indices{1, 1, 1});
    EXPECT_EQ(copyToVector(*device_, inputs.span()), (std::vector<float>{5, 6, 1, 2}));
    EXPECT_EQ(copyToVector(*device_, targets.span()), (std::vector<float>{2, 1}));
  }
}

TEST_F(Datasets, StandardizeEachFeatureInsteadOfScalingIt) {
  device_ = openAcceleratorUnderTest();
  featureStats_ = {{6, 8}, {4, 2}};
  const DeviceArray<float> inputs(*device_, 4);
  const DeviceArray<float> targets(*device_, 2);
  Dataset dataset = load(inputs_, {1, 0, 2});
  dataset.select(0, Indices{2, 0});
  dataset.gather(0, {0, 2}, {inputs.data(), DType::F32, 2, 2}, {targets.data(), DType::F32, 2, 1});
  EXPECT_EQ(copyToVector(*device_, inputs.span()), (std::vector<float>{1, 2, -1, -2}));
}

TEST_F(Datasets, StandardizeLargeValuesInDoublePrecision) {
  for (double& value : inputs_) value += 1e12;
  featureStats_ = {{1e12 + 6, 1e12 + 8}, {4, 2}};
  deviceByteBudget_ = 1000;
  for (const bool usesAccelerator : {false, true}) {
    if (usesAccelerator) device_ = openAcceleratorUnderTest();
    const DeviceArray<float> inputs(*device_, 4);
    const DeviceArray<float> targets(*device_, 2);
    Dataset dataset = load(inputs_, {1, 0, 2});
    const size_t slot = device_->slotCount() - 1;
    dataset.select(slot, Indices{2, 0});
    dataset.gather(slot, {0, 2}, {inputs.data(), DType::F32, 2, 2},
                   {targets.data(), DType::F32, 2, 1});
    EXPECT_EQ(copyToVector(*device_, inputs.span()), (std::vector<float>{1, 2, -1, -2}));
    EXPECT_EQ(copyToVector(*device_, targets.span()), (std::vector<float>{2, 1}));
  }
}

TEST_F(Datasets, ReportTheFirstNonFiniteInput) {
  inputs_[5] = 1e300;
  EXPECT_THAT(getErrorMessage([&] { load(inputs_, {0, 0, 0}); }),
              HasSubstr("x.npy: sample 2 (counting from 0) holds 1e+300 at position 1"));
  inputs_[2] = std::numeric_limits<double>::quiet_NaN();
  EXPECT_THAT(getErrorMessage([&] { load(inputs_, {0, 0, 0}); }),
              HasSubstr("x.npy: sample 1 (counting from 0) holds NaN at position 0"));
}

TEST_F(Datasets, ReportALabelThatIsInvalidForTheLoss) {
  for (const float label : {3.0F, -1.0F, 0.5F}) {
    EXPECT_THAT(getLabelError(label, LossKind::CrossEntropy),
                testing::AllOf(HasSubstr("y.npy: sample 1"), HasSubstr("from 0 to 2")));
  }
  EXPECT_THAT(getLabelError(2, LossKind::BinaryCrossEntropy), HasSubstr("from 0 to 1"));
  EXPECT_THAT(getLabelError(std::numeric_limits<float>::infinity(), LossKind::MeanSquaredError),
              HasSubstr("finite"));
}

}  // namespace
}  // namespace lockstep
