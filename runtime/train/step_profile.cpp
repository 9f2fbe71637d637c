#include "train/step_profile.h"

#include <sys/mman.h>

#include "base/error.h"
#include "elastic/batch_partition.h"
#include "train/trainer.h"

namespace lockstep {
namespace {

// The rates of an H100 SXM: a device-to-device copy, and for each ComputeUnit the datasheet's fp32
// rate, a large bf16 GEMM, and cuDNN's causal attention forward and deterministic backward.
constexpr double kPeakBytesPerSecond = 3.0e12;
constexpr std::array kPeakFlopsPerSecond{67e12, 790e12, 532e12, 344e12};

// A device whose ops are recorded. Without a GPU, its memory is only reserved address space.
class ProfiledDevice final : public Device {
 public:
  explicit ProfiledDevice(Accelerator* gpu) : gpu_(gpu), ops_(*this, gpu) {}

  ProfilingOps& ops() override { return ops_; }
  Accelerator* accelerator() override { return gpu_; }

  Memory allocate(size_t bytes) override {
    return gpu_ == nullptr ? reserveAddresses(bytes, PROT_NONE) : gpu_->allocate(bytes);
  }
  Memory allocatePinned(size_t bytes) override {
    return gpu_ == nullptr ? reserveAddresses(bytes, PROT_READ | PROT_WRITE)
                           : gpu_->allocatePinned(bytes);
  }
  void copyToDevice(ConstBytes host, void* destination) override {
    if (gpu_ != nullptr) gpu_->copyToDevice(host, destination);
  }
  void copyToHost(const void* source, Bytes host) override {
    if (gpu_ != nullptr) gpu_->copyToHost(source, host);
  }
  void copyToDeviceAsync(ConstBytes pinned, void* destination) override {
    ops_.record({"copyFromHost", std::to_string(pinned.size()), false, pinned.size()},
                [&](GpuOps& /*ops*/) { gpu_->copyToDeviceAsync(pinned, destination); });
  }
  void fillZero(void* destination, size_t bytes) override {
    ops_.record({"memset", std::to_string(bytes), /*isLibraryCall=*/true, bytes},
                [&](GpuOps& /*ops*/) { gpu_->fillZero(destination, bytes); });
  }
  void reduce(Reduction /*reduction*/, int /*averageDivisor*/,
              std::span<const TypedSpan> /*sources*/,
              std::span<const TypedSpan> /*destinations*/) override {
    ensure(false, "a profiled step has no collectives");
  }

 private:
  static Memory reserveAddresses(size_t bytes, int protection) {
    bytes = std::max<size_t>(bytes, 1);
    void* address = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (address == MAP_FAILED) throw ResourceExhausted("cannot reserve {} bytes", bytes);
    return {static_cast<std::byte*>(address), [bytes](std::byte* same) { munmap(same, bytes); }};
  }

  Accelerator* gpu_;
  ProfilingOps ops_;
};

std::vector<IndexRange> findLargestLocalBatch(const BatchPartition& partition, size_t batchSize,
                                              int workerCount) {
  const auto countSamples = [](const std::vector<IndexRange>& microBatches) {
    return microBatches.empty() ? size_t{0} : microBatches.back().end - microBatches.front().begin;
  };
  std::vector<IndexRange> largest;
  std::vector<IndexRange> microBatches;
  for (int rank = 0; rank < workerCount; ++rank) {
    partition.getMicroBatches(batchSize, rank, microBatches);
    if (countSamples(microBatches) > countSamples(largest)) largest = microBatches;
  }
  return largest;
}

// Enqueues the same calls as a worker's step, except for the collectives.
class LocalStep {
 public:
  LocalStep(const JobSpec& spec, Device& device)
      : trainer_(spec, device),
        gradient_(device, trainer_.getGradientLayout({}).parameters.size()),
        lossSums_(device, 1),
        batchSize_(trainer_.getBatchSize(0)) {
    const std::span<float> state = trainer_.allocateShard({});
    if (device.accelerator() != nullptr) {
      // A GPU runs faster on zeros than on real values.
      std::vector<float> initialState(state.size());
      trainer_.initializeState(initialState);
      device.copyToDevice(std::as_bytes(std::span(initialState)), state.data());
    }
    trainer_.resume(spec, [](std::span<double> /*statistics*/) {});
    const BatchPartition partition(spec.workers(), spec.training.microBatchSize,
                                   spec.training.reproducible);
    microBatches_ = findLargestLocalBatch(partition, batchSize_, spec.workers());
    trainer_.prepare(0, 0, {microBatches_.front().begin, microBatches_.back().end});
    trainer_.prepareUpdate(0, 0);
  }

  void enqueue() {
    WriteMode mode = WriteMode::Overwrite;
    for (const IndexRange positions : microBatches_) {
      trainer_.load({positions});
      trainer_.forward({positions});
      trainer_.backwardInto({positions}, {1 / static_cast<float>(batchSize_)}, lossSums_.data(),
                            gradient_.data(), std::exchange(mode, WriteMode::Accumulate));
    }
    GradientSegment segment{.first = gradient_.span()};
    trainer_.update({{&segment, 1}});
  }

  void waitForDevice(Device& device) const { device.read(lossSums_.data()); }

 private:
  Trainer trainer_;
  DeviceArray<float> gradient_;
  DeviceArray<LossSums> lossSums_;
  size_t batchSize_;
  std::vector<IndexRange> microBatches_;
};

// Returns the median duration of each call over several replays of the step's graph. An empty call
// is timed too, and its duration, the cost of the timestamps, is subtracted.
std::vector<double> measureCalls(LocalStep& step, ProfilingOps& ops, Accelerator& gpu) {
  constexpr size_t kReplayCount = 15;
  const size_t callCount = ops.calls().size();
  ops.reset(callCount + 1);
  const std::unique_ptr<Graph> graph = gpu.captureGraph([&] {
    step.enqueue();
    ops.record({}, [](GpuOps& /*ops*/) {});
  });
  std::vector<std::array<double, kReplayCount>> samples(callCount + 1);
  for (size_t replay = 0; replay < kReplayCount; ++replay) {
    graph->launch();
    step.waitForDevice(gpu);
    for (size_t i = 0; i <= callCount; ++i) samples[i][replay] = ops.getSeconds(i);
  }
  for (auto& durations : samples) std::ranges::sort(durations);
  std::vector<double> seconds(callCount);
  for (size_t i = 0; i < callCount; ++i) {
    seconds[i] = std::max(0.0, samples[i][kReplayCount / 2] - samples.back()[kReplayCount / 2]);
  }
  return seconds;
}

}  // namespace

std::vector<ProfileRow> profileStep(JobSpec spec, Accelerator* gpu) {
  if (spec.isCommand()) throw InputError("spec.command: only a built-in model can be profiled");
  spec.device = "cuda";
  ProfiledDevice device(gpu);
  LocalStep step(spec, device);
  device.ops().reset();
  step.enqueue();
  const std::vector<CallCost> calls = device.ops().calls();
  const std::vector<double> seconds =
      gpu == nullptr ? std::vector<double>(calls.size()) : measureCalls(step, device.ops(), *gpu);

  std::vector<ProfileRow> rows;
  for (size_t i = 0; i < calls.size(); ++i) {
    const CallCost& call = calls[i];
    auto row = std::ranges::find_if(rows, [&](const ProfileRow& other) {
      return other.cost.name == call.name && other.cost.shape == call.shape;
    });
    if (row == rows.end())
      row = rows.insert(row, ProfileRow{.cost = {call.name, call.shape, call.isLibraryCall}});
    ++row->callCount;
    row->cost.byteCount += call.byteCount;
    row->cost.flopCount += call.flopCount;
    row->minSeconds += std::max(static_cast<double>(call.byteCount) / kPeakBytesPerSecond,
                                static_cast<double>(call.flopCount) /
                                    kPeakFlopsPerSecond.at(std::to_underlying(call.unit)));
    row->measuredSeconds += seconds[i];
  }
  return rows;
}

}  // namespace lockstep
