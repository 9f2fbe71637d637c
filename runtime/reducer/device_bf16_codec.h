#pragma once

#include "reducer/host_reducer.h"

namespace lockstep {

// The bf16 codec on NCCL. It enqueues all work on Stream::Comm, and supports CUDA graph capture.
//
// A bucket is converted to bf16 and split into one chunk for each rank. After an all-to-all, each
// rank sums its chunk in fp32, so the rounding error does not grow with the number of ranks. An
// all-reduce then all-gathers the sums in bf16. A reduce-scatter keeps them in fp32, and sends them
// to their shards' owners after the last bucket. (Sending each bucket straight to its owner would
// serialize on that rank's link.) Small tensors are packed, and all-reduced in fp32 at the end.
class DeviceBf16Codec {
 public:
  // `buffer` is F32. If `shardedRange` is set, the codec reduce-scatters: getEvenRange() splits
  // that range into one shard per rank, and each rank receives only the sums of its own shard.
  DeviceBf16Codec(Communicator& comm, Accelerator& device, TypedSpan buffer,
                  std::span<const IndexRange> buckets, std::optional<IndexRange> shardedRange,
                  const ReduceAlgorithmOptions& options);

  void startBucket(size_t bucketIndex);
  // Call it after the last bucket.
  void finish();
  // Adds the bytes of one completed step to the telemetry.
  void recordStepTelemetry() const;

 private:
  // An uncompressed range of the buffer, and its offset in packedUncompressed_.
  struct UncompressedRange {
    IndexRange range;
    size_t packedOffset;
  };

  struct BucketPlan {
    // Spans the bucket's tensors of at least compression.minBytes, from the first to the last.
    // finish() overwrites any smaller tensors between them with their fp32 sums.
    IndexRange compressed;
    size_t chunkSize = 0;
    std::vector<UncompressedRange> uncompressedRanges;

    // Returns the range of the buffer that `rank` sums.
    IndexRange getChunk(int rank) const;
  };

  void planBucket(IndexRange bucket, std::span<const GradientTensor> tensors);
  void planReshard(IndexRange shardedRange);
  void reduceCompressed(const BucketPlan& plan);
  TypedSpan getPacked(const UncompressedRange& uncompressed) const;

  Communicator& comm_;
  Accelerator& device_;
  TypedSpan buffer_;
  bool isSharded_;
  Telemetry* telemetry_;
  std::vector<BucketPlan> plans_;
  size_t uncompressedFloatCount_ = 0;
  size_t uncompressedBytes_ = 0;  // This and compressedBytes_ count what this rank sends in a step.
  size_t compressedBytes_ = 0;
  std::vector<Transfer> finalSends_;
  std::vector<Transfer> finalReceives_;
  // Buckets run one after another on Stream::Comm, so they share the two bf16 buffers.
  std::optional<DeviceArray<uint16_t>> sendBuffer_;
  std::optional<DeviceArray<uint16_t>> receiveBuffer_;
  std::optional<DeviceArray<float>> packedUncompressed_;
};

}  // namespace lockstep
