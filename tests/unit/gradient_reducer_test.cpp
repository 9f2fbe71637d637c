#include "reducer/gradient_reducer.h"

#include <cmath>
#include <limits>
#include <ranges>

#include "base/bfloat16.h"
#include "base/error.h"
#include "reducer/buckets.h"
#include "support/accelerators.h"
#include "support/values.h"
#include "support/workers.h"

namespace lockstep {
namespace {

// The largest group has more ranks than micro-batches, so some local batches are empty.
constexpr size_t kMicroBatchCount = 4;
// This count splits into aligned shards at every tested group size.
constexpr size_t kGradientCount = 50'400;

// Returns the gradient of one micro-batch.
using GradientSource = std::function<std::vector<float>(size_t microBatch)>;
using ValueGenerator = std::vector<float> (*)(uint64_t seed, size_t count);

GradientReducerOptions makeBucketedOptions(size_t maxFixedPointTerms = 0, bool isSharded = false) {
  return {.buffer = {.gradientCount = kGradientCount,
                     .bucketBoundaries = {0, 16, 4096, 20'000, 50'384},
                     .bucketBytes = 10'000,
                     .isSharded = isSharded},
          .maxFixedPointTerms = maxFixedPointTerms};
}

const std::vector kReducerSetups{TestSetup::Shm, TestSetup::Gloo, TestSetup::Nccl,
                                 TestSetup::GlooWithGpus};

// Drives one rank's GradientReducer as a trainer would.
struct ReducerDriver {
  ReducerDriver(const TestWorker& worker, Communicator& group, GradientReducerOptions chosenOptions)
      : device(worker.device),
        comm(group),
        options(std::move(chosenOptions)),
        reducer(comm, device, options) {}

  // Writes this rank's micro-batch gradients layer by layer, as backward does.
  void runBackward(const GradientSource& getGradient, bool overlap = true) {
    reducer.prepare(0, {.reconfigureVotes = comm.rank() == 0 ? 1.0F : 0.0F, .rebalanceVotes = 1});
    reducer.begin(overlap);
    const IndexRange local = getEvenRange(kMicroBatchCount, comm.rank(), comm.size());
    if (local.size() == 0) reducer.contributeZeros();
    for (size_t microBatch = local.begin; microBatch < local.end; ++microBatch) {
      const WriteMode mode = reducer.beginMicroBatch(microBatch + 1 == local.end);
      const std::vector<float> gradient = getGradient(microBatch);
      write(std::array{0.25F, 0.125F}, &reducer.lossSums()->loss, WriteMode::Accumulate);
      size_t end = gradient.size();
      for (const size_t begin : options.buffer.bucketBoundaries | std::views::reverse) {
        write(std::span(gradient).subspan(begin, end - begin), reducer.gradient() + begin, mode);
        reducer.markReadyFrom(begin);
        end = begin;
      }
    }
  }

  void write(std::span<const float> source, float* destination, WriteMode mode) const {
    std::vector<float> values = copyToVector(device, std::span(destination, source.size()));
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = source[i] + (mode == WriteMode::Accumulate ? values[i] : 0);
    }
    device.copyToDevice(std::as_bytes(std::span(values)), destination);
  }

  ReducedGradient finish() {
    const ReducedGradient gradient = reducer.finish();
    comm.synchronize();
    if (gradient.isCorrupt != nullptr && device.read(gradient.isCorrupt) != 0) {
      throw PeerLost("the gradient is corrupt");
    }
    return gradient;
  }

  // Returns the range of the gradient that this rank must receive.
  IndexRange getShard() const {
    const size_t count = options.buffer.gradientCount;
    return options.buffer.isSharded ? getEvenRange(count, comm.rank(), comm.size())
                                    : IndexRange{0, count};
  }

  template <typename T>
  std::vector<T> finishAndRead() {
    std::vector<T> values;
    for (const GradientSegment& part : finish().segments) {
      EXPECT_EQ(part.offset, getShard().begin + values.size());
      EXPECT_EQ(part.offset % kAlignmentFloats, 0);
      EXPECT_EQ(part.first.type, getDType<T>());
      const auto first =
          copyToVector(device, std::span(reinterpret_cast<T*>(part.first.data), part.first.count));
      const auto* second = reinterpret_cast<const T*>(part.second);
      for (size_t i = 0; i < first.size(); ++i) {
        values.push_back(first[i] + (second == nullptr ? 0 : second[i]));
      }
    }
    return values;
  }

  Device& device;
  Communicator& comm;
  GradientReducerOptions options;
  GradientReducer reducer;
};

template <typename T>
std::vector<T> sumInOneProcess(const GradientSource& getGradient, IndexRange range) {
  std::vector<T> sums(range.size());
  for (size_t microBatch = 0; microBatch < kMicroBatchCount; ++microBatch) {
    const std::vector<float> gradient = getGradient(microBatch);
    for (size_t i = 0; i < sums.size(); ++i) {
      const float value = gradient[range.begin + i];
      sums[i] += static_cast<T>(std::is_integral_v<T> ? std::rint(value * 0x1p40F) : value);
    }
  }
  return sums;
}

class SummedGradient : public GroupTest {
 protected:
  // Runs several steps, to detect data that leaks from one step into the next.
  template <typename T>
  static void expectExactSums(const GradientReducerOptions& options, ValueGenerator generate,
                              bool overlap = true) {
    runOnEachWorker([&](const TestWorker& worker) {
      Communicator comm = worker.connect();
      ReducerDriver driver(worker, comm, options);
      for (size_t step = 0; step < 3; ++step) {
        const GradientSource getGradient = [&](size_t microBatch) {
          return generate(step * kMicroBatchCount + microBatch, options.buffer.gradientCount);
        };
        driver.runBackward(getGradient, overlap);
        EXPECT_TRUE(haveSameBits(driver.finishAndRead<T>(),
                                 sumInOneProcess<T>(getGradient, driver.getShard())));
        const ReduceResult result = driver.reducer.release(0);
        EXPECT_TRUE(result.isInRange);
        EXPECT_EQ(result.header.lossSums.loss, 1);
        EXPECT_EQ(result.header.lossSums.accuracy, 0.5);
        EXPECT_EQ(result.header.reconfigureVotes, 1);
        EXPECT_EQ(result.header.rebalanceVotes, worker.size);
      }
    });
  }
};

TEST_P(SummedGradient, IsTheSumOfAllMicroBatches) {
  expectExactSums<float>(makeBucketedOptions(), makeSmallIntegers<float>);
}

TEST_P(SummedGradient, IsTheSumOfEachShardWithReduceScatter) {
  expectExactSums<float>(makeBucketedOptions(0, /*isSharded=*/true), makeSmallIntegers<float>);
}

TEST_P(SummedGradient, IsTheSameWithoutOverlap) {
  expectExactSums<float>(makeBucketedOptions(), makeSmallIntegers<float>, /*overlap=*/false);
}

TEST_P(SummedGradient, MayHaveFewerAlignedBlocksThanRanks) {
  expectExactSums<float>(
      {.buffer = {.gradientCount = kAlignmentFloats, .bucketBoundaries = {0}, .bucketBytes = 1}},
      makeSmallIntegers<float>);
}

TEST_P(SummedGradient, InFixedPointHasTheSameBitsAtAnyWorkerCount) {
  for (const bool isSharded : {false, true}) {
    expectExactSums<int64_t>(makeBucketedOptions(kMicroBatchCount, isSharded), makeRandomFloats);
  }
}

TEST_P(SummedGradient, InFixedPointReportsAnOutOfRangeValueOnEveryRank) {
  runOnEachWorker([](const TestWorker& worker) {
    Communicator comm = worker.connect();
    ReducerDriver driver(worker, comm, makeBucketedOptions(kMicroBatchCount));
    const float limit = driver.reducer.fixedPointLimit();
    for (const float value : {-limit, std::numeric_limits<float>::quiet_NaN(), limit / 2}) {
      driver.runBackward([&](size_t microBatch) {
        std::vector<float> gradient(kGradientCount);
        if (microBatch == 1) gradient.back() = value;
        return gradient;
      });
      driver.finish();
      EXPECT_EQ(driver.reducer.release(0).isInRange, value == limit / 2) << value;
    }
  });
}

// Only micro-batch 1 is nonzero, so the sum equals its gradient, either rounded to bf16 or exact.
TEST_P(SummedGradient, WithTheBf16CodecRoundsOnlyLargeTensors) {
  // The offsets include the kHeaderElements that precede the gradient in its buffer. The second
  // tensor is below minBytes, and the last is too short to give each of five ranks a chunk.
  const std::vector<GradientTensor> tensors{{{32, 2001}, 1},
                                            {{2016, 2030}, 1},
                                            {{2032, 4100}, 1},
                                            {{4112, 20'011}, 1},
                                            {{20'016, 20'049}, 1}};
  const std::vector<float> values = makeRandomFloats(7, kGradientCount);
  for (const bool isSharded : {false, true}) {
    runOnEachWorker([&](const TestWorker& worker) {
      GradientReducerOptions options = makeBucketedOptions(0, isSharded);
      options.buffer.algorithm = {.compression = {.method = CodecKind::Bf16, .minBytes = 100},
                                  .tensors = tensors};
      std::vector<float> expected = values;
      for (const GradientTensor& tensor : options.buffer.algorithm.listLargeTensors()) {
        for (size_t i = tensor.range.begin; i < tensor.range.end && worker.size > 1; ++i) {
          float& value = expected[i - kHeaderElements];
          value = fromBFloat16Bits(toBFloat16Bits(value));
        }
      }
      Communicator comm = worker.connect();
      ReducerDriver driver(worker, comm, options);
      driver.runBackward([&](size_t microBatch) {
        return microBatch == 1 ? values : std::vector<float>(kGradientCount);
      });
      const IndexRange shard = driver.getShard();
      EXPECT_TRUE(haveSameBits(driver.finishAndRead<float>(),
                               std::span(expected).subspan(shard.begin, shard.size())));
      EXPECT_EQ(driver.reducer.release(0).header.rebalanceVotes, worker.size);
    });
  }
}

TEST_P(SummedGradient, HasABoundedBucketCountOnNccl) {
  runOnEachWorker([](const TestWorker& worker) {
    constexpr size_t kLayerCount = 100;
    GradientBufferOptions options{.gradientCount = kLayerCount * kAlignmentFloats,
                                  .bucketBytes = 1};
    for (size_t i = 0; i < kLayerCount; ++i)
      options.bucketBoundaries.push_back(i * kAlignmentFloats);
    Communicator comm = worker.connect();
    const size_t bucketCount = GradientBuffer(comm, worker.device, options).buckets().size();
    if (comm.isStreamOrdered()) {
      EXPECT_GT(bucketCount, 8);
      EXPECT_LE(bucketCount, 16);
    } else {
      EXPECT_EQ(bucketCount, comm.supportsZeroCopy() ? 1 : kLayerCount);
    }
    comm.barrier();
  });
}

INSTANTIATE_TEST_SUITE_P(, SummedGradient, GroupTest::combineConfigs({1, 2, 3, 5}, kReducerSetups),
                         GroupTest::getConfigName);

class InterruptedReduction : public GroupTest {
 protected:
  // The last rank calls `fail`. The others call `endStep` with buckets in flight.
  template <typename Error>
  static void expectStepToThrow(void (TestWorker::*fail)() const, void (*endStep)(ReducerDriver&)) {
    runOnEachWorker([&](const TestWorker& worker) {
      Communicator comm = worker.connect();
      const GradientSource source = [](size_t seed) {
        return makeRandomFloats(seed, kGradientCount);
      };
      const auto runSteps = [&] {
        ReducerDriver driver(worker, comm, makeBucketedOptions());
        // Run one step before the failure: NCCL connects on first use, which would block on the
        // failed peer.
        driver.runBackward(source);
        driver.finish();
        driver.reducer.release(0);
        worker.waitForAll("ready");
        if (worker.isLast()) (worker.*fail)();
        driver.runBackward(source);
        if (std::is_same_v<Error, InputError>) {
          // Without this barrier, the first rank to unwind would make the others throw PeerLost.
          worker.signalEvent("backward");
          for (int peer = 0; peer + 1 < worker.size; ++peer) worker.waitForEvent("backward", peer);
        }
        endStep(driver);
      };
      EXPECT_THROW(runSteps(), Error);
    });
  }
};

TEST_P(InterruptedReduction, NeverFinishesWithoutAKilledPeer) {
  expectStepToThrow<PeerLost>(&TestWorker::die, [](ReducerDriver& driver) { driver.finish(); });
}

TEST_P(InterruptedReduction, UnwindsWithoutWaitingForAFrozenPeer) {
  expectStepToThrow<InputError>(&TestWorker::freeze,
                                [](ReducerDriver&) { throw InputError("the disk is full"); });
}

INSTANTIATE_TEST_SUITE_P(, InterruptedReduction, GroupTest::combineConfigs({2, 3}, kReducerSetups),
                         GroupTest::getConfigName);

TEST(Buckets, RunFromTheEndAndCloseAtTheFirstBoundaryPastTheirSize) {
  const std::vector<size_t> boundaries{0, 10, 50, 60, 90};
  EXPECT_EQ(planBuckets(boundaries, 100, 40),
            (std::vector<IndexRange>{{60, 100}, {10, 60}, {0, 10}}));
  EXPECT_EQ(planBuckets(boundaries, 100, 1000), (std::vector<IndexRange>{{0, 100}}));
  EXPECT_EQ(planBuckets({}, 100, 1), (std::vector<IndexRange>{{0, 100}}));
}

TEST(Buckets, TheFirstOneClosesEarly) {
  const std::vector<size_t> boundaries{0, 1'000'000, 2'000'000};
  EXPECT_EQ(planBuckets(boundaries, 3'000'000, 10'000'000),
            (std::vector<IndexRange>{{2'000'000, 3'000'000}, {0, 2'000'000}}));
}

}  // namespace
}  // namespace lockstep
