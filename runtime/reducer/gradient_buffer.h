#pragma once

#include "reducer/device_bf16_codec.h"

namespace lockstep {

// The number of elements before the gradient in a GradientBuffer. They hold a StepHeader.
constexpr size_t kHeaderElements = kAlignmentFloats;

struct GradientBufferOptions {
  size_t gradientCount = 0;
  DType type = DType::F32;
  std::vector<size_t> bucketBoundaries;  // The gradient offsets at which a bucket may begin.
  size_t bucketBytes = 0;
  // Selects a reduce-scatter. Each rank's shard size must then be a multiple of kAlignmentFloats.
  bool isSharded = false;
  // Whether the result may be views of peers' memory, on the CPU.
  bool allowsZeroCopy = true;
  // Whether finishReduce() ends with Communicator::enqueueAbortCheck on NCCL.
  bool checksAbort = true;
  ReduceAlgorithmOptions algorithm;  // Its tensor ranges count from the start of the header.
};

// Owns the device memory of a header and a gradient, and reduces it in buckets. It must not
// outlive its communicator. If a reduction may be in flight, call Communicator::abortAndWait before
// destroying it.
//
// In each step, call beginStep, write data(), call startBucket for any number of buckets, call
// finishReduce, and run the optimizer update. Call release once the device has completed the step.
class GradientBuffer {
 public:
  // A collective call: every rank of `comm` must construct its buffer.
  GradientBuffer(Communicator& comm, Device& device, const GradientBufferOptions& options);

  TypedSpan data() const { return data_; }
  // Returns ranges of data(), from its end to its start.
  std::span<const IndexRange> buckets() const { return buckets_; }
  size_t startedBucketCount() const { return startedBucketCount_; }
  // Returns whether the reduction copies device memory to the host, and so waits for the device.
  bool isStagedThroughHost() const;

  // Waits until data() may be written.
  void beginStep();
  // Starts to reduce the next bucket, concurrently with later compute-stream work.
  void startBucket() { reduceNextBucket(Stream::Comm); }
  // Reduces the remaining buckets, and returns the result in order of offset. The first segment
  // starts with the header. Offsets count from the start of data().
  std::span<GradientSegment> finishReduce();
  void release();

 private:
  void planBucketRanges(const GradientBufferOptions& options, bool usesDeviceCodec);
  void reduceNextBucket(Stream stream);

  Communicator& comm_;
  bool isOnGpu_;
  bool isSharded_;
  bool checksAbort_;
  std::unique_ptr<HostReducer> hostReducer_;
  std::optional<SharedMemory> sharedMemory_;  // Set for the zero-copy all-reduce.
  std::optional<DeviceArray<std::byte>> deviceMemory_;
  TypedSpan data_;
  std::vector<IndexRange> buckets_;
  std::optional<DeviceBf16Codec> deviceCodec_;
  std::vector<GradientSegment> segments_;
  size_t startedBucketCount_ = 0;
};

// Copies between two ranges of device memory, on the compute stream.
void copyOnDevice(Device& device, ConstBytes source, void* destination);

}  // namespace lockstep
