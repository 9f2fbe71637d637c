#pragma once

#include <optional>
#include <vector>

#include "ops/ops.h"
#include "reducer/gradient_buffer.h"

namespace lockstep {

// Values that are all-reduced together with the gradient, so that a step needs no other collective.
struct StepHeader {
  LossSums lossSums;
  // A rank sets one of these to 1 to request a membership change, a new partition of the batch or a
  // checkpoint. After the all-reduce, every rank sees the number of requests.
  float reconfigureVotes = 0;
  float rebalanceVotes = 0;
  float checkpointVotes = 0;
};

struct ReducedGradient {
  std::span<GradientSegment> segments;  // In order of offset.
  // Null, or a device flag. If it is nonzero when the update runs, the update must change nothing.
  const uint32_t* isCorrupt = nullptr;
  // Set on a rank that has only a shard of the gradient. It receives that shard's sums of squares,
  // in device memory, and adds those of the other shards. If it throws, nothing is updated.
  std::function<void(std::span<double>)> beforeUpdate;
};

// The result of a reduction, which the host can read once the device has completed the step.
struct ReduceResult {
  StepHeader header;
  bool isInRange = true;  // False if a value did not fit the fixed-point format.
};

struct GradientReducerOptions {
  GradientBufferOptions buffer;  // `buffer.type` is ignored; maxFixedPointTerms determines it.
  // If not zero, up to this many micro-batch gradients are summed in fixed point, which is
  // associative.
  size_t maxFixedPointTerms = 0;
  // If set, the header is further summed over this communicator, to which each group of replicas
  // contributes its header once. A pipeline's stages commit a step together in this way.
  Communicator* headerComm = nullptr;
};

// Accumulates a rank's micro-batch gradients, and reduces them over all ranks while backward runs.
// It is recreated with the communicator whenever the set of workers changes.
//
// In each step, call prepare and begin; for each micro-batch, call beginMicroBatch and then
// markReadyFrom with offsets that decrease to zero; call finish; and run the optimizer update. Call
// release once the device has completed the step. The calls from begin to finish may be captured in
// a CUDA graph, unless the reduction is staged through the host.
class GradientReducer {
 public:
  // A collective call: every rank of `comm` must construct its reducer.
  GradientReducer(Communicator& comm, Device& device, const GradientReducerOptions& options);
  // Aborts the communicator if a step has not been released.
  ~GradientReducer();

  // `slot` selects the pinned memory of one in-flight step (see Device::slotCount).
  void prepare(size_t slot, const StepHeader& localHeader);
  // Waits until peers have finished reading the previous gradient. With `overlap`, buckets are
  // reduced as soon as they are ready.
  void begin(bool overlap);
  // Returns how backward must write to gradient().
  WriteMode beginMicroBatch(bool isLast);
  float* gradient() const { return floats_ + kHeaderElements; }
  LossSums* lossSums() const { return &reinterpret_cast<StepHeader*>(floats_)->lossSums; }
  // Declares the gradient complete from `offset` to its end, for the current micro-batch.
  void markReadyFrom(size_t offset);
  // Contributes a zero gradient. A rank with an empty local batch calls this instead of running
  // micro-batches.
  void contributeZeros();
  // Waits for the device if finish() would, so that the timer counts backward as compute time and
  // not as wait time.
  void waitForBackward();
  ReducedGradient finish();
  ReduceResult release(size_t slot);

  // Returns the header and the gradient in fp32, before any conversion to fixed point.
  std::span<float> localBuffer() const { return {floats_, buffer_.data().count}; }
  float fixedPointLimit() const { return fixedPointLimit_; }

 private:
  struct Slot {
    StepHeader localHeader;
    // The reduced header as two arrays that release() adds (see GradientSegment). Each has
    // kHeaderElements of the buffer's type.
    std::array<std::byte, 2 * kHeaderElements * sizeof(int64_t)> addends;
  };

  bool isFixedPoint() const { return buffer_.data().type == DType::I64; }
  void addInFixedPoint(IndexRange range);
  void saveHeader(const GradientSegment& header);

  Communicator& comm_;
  Communicator* headerComm_;
  Device& device_;
  float fixedPointLimit_;
  PinnedArray<Slot> slots_;
  GradientBuffer buffer_;
  // With fixed point: one micro-batch's header and gradient in fp32.
  std::optional<DeviceArray<float>> floatBuffer_;
  std::optional<DeviceArray<std::byte>> headerAddends_;  // Set with headerComm_.
  float* floats_;

  int pendingStepCount_ = 0;
  size_t slot_ = 0;
  bool overlap_ = false;
  size_t microBatchCount_ = 0;
  bool isLastMicroBatch_ = false;
  size_t readyFrom_ = 0;
};

}  // namespace lockstep
