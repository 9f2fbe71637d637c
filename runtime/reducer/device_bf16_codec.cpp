#include "reducer/device_bf16_codec.h"

#include <algorithm>

namespace lockstep {
namespace {

TypedSpan viewAsBf16(const DeviceArray<uint16_t>& array) {
  return {TypedSpan(array.span()).data, array.span().size(), DType::BF16};
}

IndexRange intersectRanges(IndexRange first, IndexRange second) {
  const size_t begin = std::max(first.begin, second.begin);
  return {begin, std::max(begin, std::min(first.end, second.end))};
}

}  // namespace

IndexRange DeviceBf16Codec::BucketPlan::getChunk(int rank) const {
  const size_t begin = compressed.begin + chunkSize * static_cast<size_t>(rank);
  return {std::min(begin, compressed.end), std::min(begin + chunkSize, compressed.end)};
}

DeviceBf16Codec::DeviceBf16Codec(Communicator& comm, Accelerator& device, TypedSpan buffer,
                                 std::span<const IndexRange> buckets,
                                 std::optional<IndexRange> shardedRange,
                                 const ReduceAlgorithmOptions& options)
    : comm_(comm),
      device_(device),
      buffer_(buffer),
      isSharded_(shardedRange.has_value()),
      telemetry_(options.telemetry) {
  const std::vector<GradientTensor> tensors = options.listLargeTensors();
  for (const IndexRange bucket : buckets) planBucket(bucket, tensors);
  if (shardedRange) planReshard(*shardedRange);
  compressedBytes_ += getAllReduceBytes(uncompressedFloatCount_ * sizeof(float), comm.size());

  const size_t maxChunkSize = std::ranges::max(plans_, {}, &BucketPlan::chunkSize).chunkSize;
  sendBuffer_.emplace(device, maxChunkSize * static_cast<size_t>(comm.size()));
  receiveBuffer_.emplace(device, sendBuffer_->span().size());
  packedUncompressed_.emplace(device, uncompressedFloatCount_);
}

void DeviceBf16Codec::planBucket(IndexRange bucket, std::span<const GradientTensor> tensors) {
  BucketPlan& plan = plans_.emplace_back();
  const auto addUncompressedRange = [&](IndexRange range) {
    if (range.size() == 0) return;
    plan.uncompressedRanges.push_back({range, uncompressedFloatCount_});
    uncompressedFloatCount_ += range.size();
  };
  size_t cursor = bucket.begin;
  for (const GradientTensor& tensor : tensors) {
    if (tensor.range.begin < bucket.begin || tensor.range.begin >= bucket.end) continue;
    if (plan.compressed.size() == 0) plan.compressed.begin = tensor.range.begin;
    addUncompressedRange({cursor, tensor.range.begin});
    cursor = tensor.range.end;
    plan.compressed.end = std::min(roundUp(cursor, kAlignmentFloats), bucket.end);
  }
  addUncompressedRange({cursor, bucket.end});

  const auto rankCount = static_cast<size_t>(comm_.size());
  plan.chunkSize = roundUp(ceilDiv(plan.compressed.size(), rankCount), kAlignmentFloats);
  const size_t allToAllCount = plan.compressed.size() - plan.getChunk(comm_.rank()).size();
  const size_t allGatherCount = isSharded_ ? 0 : plan.chunkSize * (rankCount - 1);
  compressedBytes_ += (allToAllCount + allGatherCount) * sizeof(uint16_t);
  uncompressedBytes_ +=
      getAllReduceBytes(bucket.size() * sizeof(float), comm_.size()) / (isSharded_ ? 2 : 1);
}

void DeviceBf16Codec::planReshard(IndexRange shardedRange) {
  const auto getShard = [&](int rank) {
    const IndexRange shard = getEvenRange(shardedRange.size(), rank, comm_.size());
    return IndexRange{shardedRange.begin + shard.begin, shardedRange.begin + shard.end};
  };
  const int self = comm_.rank();
  for (const BucketPlan& plan : plans_) {
    for (int peer = 0; peer < comm_.size(); ++peer) {
      if (peer == self) continue;
      const IndexRange sent = intersectRanges(plan.getChunk(self), getShard(peer));
      const IndexRange received = intersectRanges(plan.getChunk(peer), getShard(self));
      if (sent.size() > 0) finalSends_.push_back({buffer_[sent].bytes(), peer});
      if (received.size() > 0) finalReceives_.push_back({buffer_[received].bytes(), peer});
      compressedBytes_ += sent.size() * sizeof(float);
    }
  }
}

TypedSpan DeviceBf16Codec::getPacked(const UncompressedRange& uncompressed) const {
  return packedUncompressed_->span().subspan(uncompressed.packedOffset, uncompressed.range.size());
}

void DeviceBf16Codec::startBucket(size_t bucketIndex) {
  const BucketPlan& plan = plans_[bucketIndex];
  device_.streamWait(Stream::Compute, Stream::Comm);
  for (const UncompressedRange& uncompressed : plan.uncompressedRanges) {
    device_.enqueueCopy(Stream::Comm, buffer_[uncompressed.range].bytes(),
                        getPacked(uncompressed).data);
  }
  if (plan.compressed.size() > 0) reduceCompressed(plan);
}

void DeviceBf16Codec::reduceCompressed(const BucketPlan& plan) {
  const TypedSpan encoded = viewAsBf16(*sendBuffer_);
  const auto getEncodedChunk = [&](int rank) {
    const IndexRange chunk = plan.getChunk(rank);
    return encoded[{chunk.begin - plan.compressed.begin, chunk.end - plan.compressed.begin}];
  };
  const int self = comm_.rank();
  const TypedSpan localChunk = getEncodedChunk(self);
  const auto rankCount = static_cast<size_t>(comm_.size());
  const TypedSpan received = viewAsBf16(*receiveBuffer_)[{0, localChunk.count * rankCount}];

  device_.enqueueSumChunks(Stream::Comm, buffer_[plan.compressed],
                           encoded[{0, plan.compressed.size()}]);
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (int peer = 0; peer < comm_.size(); ++peer) {
    if (peer == self) continue;
    sends.push_back({getEncodedChunk(peer).bytes(), peer});
    receives.push_back({getEvenShard(received, peer, comm_.size()).bytes(), peer});
  }
  comm_.batchSendRecv(sends, receives, Operation::ReduceScatter);
  if (localChunk.count > 0) {
    device_.enqueueCopy(Stream::Comm, localChunk.bytes(),
                        getEvenShard(received, self, comm_.size()).data);
    device_.enqueueSumChunks(Stream::Comm, received,
                             isSharded_ ? buffer_[plan.getChunk(self)] : localChunk);
  }
  if (isSharded_) return;
  comm_.allGather(encoded[{0, plan.chunkSize * rankCount}], Stream::Comm);
  device_.enqueueSumChunks(Stream::Comm, encoded[{0, plan.compressed.size()}],
                           buffer_[plan.compressed]);
}

void DeviceBf16Codec::finish() {
  if (isSharded_) comm_.batchSendRecv(finalSends_, finalReceives_, Operation::ReduceScatter);
  if (uncompressedFloatCount_ == 0) return;
  comm_.allReduce(packedUncompressed_->span(), Reduction::Sum, Stream::Comm);
  for (const BucketPlan& plan : plans_) {
    for (const UncompressedRange& uncompressed : plan.uncompressedRanges) {
      device_.enqueueCopy(Stream::Comm, getPacked(uncompressed).bytes(),
                          buffer_[uncompressed.range].data);
    }
  }
}

void DeviceBf16Codec::recordStepTelemetry() const {
  if (telemetry_ == nullptr) return;
  telemetry_->bytesBeforeCodec.add(uncompressedBytes_);
  telemetry_->bytesAfterCodec.add(compressedBytes_);
}

}  // namespace lockstep
