// The memory, streams and graphs of the accelerator under test, and the fake GPU's own checks.

#include "ops/ops.h"
#include "ops/portable/kernel_call.h"
#include "support/accelerators.h"
#include "support/error_message.h"
#include "support/values.h"

namespace lockstep {
namespace {

class AcceleratorTest : public testing::Test {
 protected:
  std::unique_ptr<Accelerator> gpu_ = openAcceleratorUnderTest();
};

TEST_F(AcceleratorTest, SumsChunksInFp32AtAnyAlignment) {
  for (const size_t count : {8, 1001, 4096}) {
    const std::vector<float> values = makeRandomFloats(1, 3 * count);
    const auto chunks = makeDeviceArray(*gpu_, values);
    const DeviceArray<std::byte> memory(*gpu_, 3 * count * sizeof(BFloat16));
    const TypedSpan rounded(memory.data(), 3 * count, DType::BF16);
    const DeviceArray<float> sums(*gpu_, count);
    gpu_->enqueueSumChunks(Stream::Compute, chunks.span(), rounded);
    gpu_->enqueueSumChunks(Stream::Compute, rounded, sums.span());
    const auto getRounded = [&](size_t i) { return static_cast<float>(BFloat16(values[i])); };
    EXPECT_TRUE(haveSameBits(copyToVector(*gpu_, sums.span()), tabulate(count, [&](size_t i) {
                               return getRounded(i) + getRounded(count + i) +
                                      getRounded(2 * count + i);
                             })));
  }
}

TEST_F(AcceleratorTest, AGraphRereadsPinnedMemoryOnBothStreams) {
  for (const size_t count : {1, 256, 257, 100'000}) {
    const PinnedArray<float> in(*gpu_, count);
    const PinnedArray<float> out(*gpu_, count);
    const DeviceArray<float> x(*gpu_, count);
    const auto calls = [&] {
      gpu_->copyToDeviceAsync(std::as_bytes(in.span()), x.data());
      const TensorView view{x.data(), DType::F32, 1, count};
      gpu_->ops().launch(kernels::ActivationForward{{view, view}, Activation::Relu});
      gpu_->streamWait(Stream::Compute, Stream::Comm);
      gpu_->enqueueCopyToHost(Stream::Comm, x.data(), std::as_writable_bytes(out.span()));
      gpu_->streamWait(Stream::Comm, Stream::Compute);
    };
    calls();
    gpu_->read(x.data());
    const std::unique_ptr<Graph> graph = gpu_->captureGraph(calls);
    for (const float value : {1.0F, -2.0F, 3.0F}) {
      std::ranges::fill(in.span(), value);
      graph->launch();
      gpu_->read(x.data());
      EXPECT_TRUE(haveSameBits(out.span(), std::vector(count, std::max(value, 0.0F))));
    }
  }
}

TEST_F(AcceleratorTest, ReportsOutOfMemoryAndStaysUsable) {
  EXPECT_THAT(getErrorMessage([&] { gpu_->allocate(size_t{1} << 42); }),
              HasSubstr("the GPU is out of memory"));
  EXPECT_EQ(gpu_->read(DeviceArray<float>(*gpu_, 1).data()), 0);
}

class FakeAcceleratorTest : public testing::Test {
 protected:
  std::unique_ptr<Accelerator> device_ = makeFakeAccelerator(openCpuDevice(), 1000);
  DeviceArray<float> value_ = makeDeviceArray(*device_, std::vector{1.0F});
};

TEST_F(FakeAcceleratorTest, AbortsOnAccessToTheWrongKindOfMemory) {
  EXPECT_DEATH(*static_cast<volatile float*>(value_.data()) = 2, "");
  float onHost = 0;
  EXPECT_DEATH(device_->fillZero(&onHost, sizeof onHost),
               "kernel arguments point to device memory");
  EXPECT_DEATH(device_->copyToHostAsync(value_.data(), asWritableBytes(onHost)), "is pinned");
}

TEST_F(FakeAcceleratorTest, ExposesAMissingEventQueryOrStreamWait) {
  const PinnedArray<float> seen(*device_, 1);
  const std::unique_ptr<Event> copied = device_->makeEvent();
  const auto countStaleReads = [&](bool isOrdered) {
    int stale = 0;
    for (int round = 0; round < 50; ++round) {
      device_->write(value_.data(), 1.0F);
      seen[0] = -1;
      device_->fillZero(value_.data(), sizeof(float));
      if (isOrdered) device_->streamWait(Stream::Compute, Stream::Comm);
      device_->enqueueCopyToHost(Stream::Comm, value_.data(), asWritableBytes(seen[0]));
      copied->record(Stream::Comm);
      EXPECT_EQ(seen[0], -1);
      EXPECT_TRUE(copied->query());
      stale += seen[0] == 1 ? 1 : 0;
    }
    return stale;
  };
  EXPECT_EQ(countStaleReads(/*isOrdered=*/true), 0);
  EXPECT_GT(countStaleReads(/*isOrdered=*/false), 5);
}

TEST(AbortGuard, StaysCorruptAfterAnAbortAStaleTokenOrAMissingOne) {
  const auto isIntactAfter = [](bool isAborted,
                                const std::function<uint64_t(const AbortGuard&)>& getIncoming) {
    AbortGuard guard{};
    for (int round = 0; round < 3; ++round) {
      guard.writeToken(round == 1 && isAborted);
      guard.incoming = round == 1 ? getIncoming(guard) : 3 * guard.outgoing;
      guard.checkToken(3);
    }
    return guard.isCorrupt == 0;
  };
  EXPECT_TRUE(isIntactAfter(false, [](const AbortGuard& guard) { return 3 * guard.outgoing; }));
  EXPECT_FALSE(
      isIntactAfter(true, [](const AbortGuard&) { return 3 * AbortGuard::computeToken(2); }));
  EXPECT_FALSE(isIntactAfter(false, [](const AbortGuard& guard) { return guard.incoming; }));
  EXPECT_FALSE(isIntactAfter(false, [](const AbortGuard& guard) { return 2 * guard.outgoing; }));
}

}  // namespace
}  // namespace lockstep
