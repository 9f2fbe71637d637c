#include "reducer/gradient_buffer.h"

#include <cstring>

#include "reducer/buckets.h"

namespace lockstep {
namespace {

// After an NCCL abort, the collectives of all queued steps must fit in the 2,048 entries of NCCL's
// proxy pool (see NcclBackend::exitIfAbortTimedOut). One collective between hosts uses dozens of
// entries.
constexpr size_t kMaxNcclBuckets = 16;

}  // namespace

GradientBuffer::GradientBuffer(Communicator& comm, Device& device,
                               const GradientBufferOptions& options)
    : comm_(comm),
      isOnGpu_(device.accelerator() != nullptr),
      isSharded_(options.isSharded && comm.size() > 1),
      checksAbort_(options.checksAbort) {
  const bool usesDeviceCodec =
      comm.isStreamOrdered() && options.algorithm.compression.method == CodecKind::Bf16;
  if (!usesDeviceCodec) hostReducer_ = makeHostReducer(comm, options.algorithm);

  const size_t count = kHeaderElements + options.gradientCount;
  const size_t bytes = count * getElementSize(options.type);
  if (options.allowsZeroCopy && !isOnGpu_ && !isSharded_ && !hostReducer_ &&
      comm.supportsZeroCopy()) {
    comm.registerMemory(sharedMemory_.emplace(bytes));
    data_ = {sharedMemory_->mapping().bytes().data(), count, options.type};
  } else {
    data_ = {deviceMemory_.emplace(device, bytes).data(), count, options.type};
  }

  planBucketRanges(options, usesDeviceCodec);
  if (!usesDeviceCodec) return;
  const IndexRange gradient{kHeaderElements, count};
  deviceCodec_.emplace(comm, *device.accelerator(), data_, buckets_,
                       isSharded_ ? std::optional(gradient) : std::nullopt, options.algorithm);
}

void GradientBuffer::planBucketRanges(const GradientBufferOptions& options, bool usesDeviceCodec) {
  // On the CPU, a shared-memory reduction is not overlapped: it needs the cores that backward uses.
  const bool canOverlap = isOnGpu_ ? comm_.size() > 1 : !comm_.supportsZeroCopy();
  // On NCCL, a HostReducer blocks this thread, so its buckets cannot overlap backward. Its
  // reduce-scatter balances the load across ranks only if it gets the full buffer.
  const bool needsOneBucket = hostReducer_ && (comm_.isStreamOrdered() || isSharded_);
  size_t bucketSize = options.bucketBytes / getElementSize(options.type);
  if (comm_.isStreamOrdered()) {
    // DeviceBf16Codec runs two collectives per bucket. Subtract 2 for the first and last buckets,
    // which may be smaller than `bucketSize`.
    const size_t maxFullBuckets = kMaxNcclBuckets / (usesDeviceCodec ? 2 : 1) - 2;
    bucketSize = std::max(bucketSize, ceilDiv(options.gradientCount, maxFullBuckets));
  }
  buckets_ = planBuckets(
      canOverlap && !needsOneBucket ? options.bucketBoundaries : std::span<const size_t>(),
      options.gradientCount, bucketSize);
  for (IndexRange& bucket : buckets_) {
    bucket = {kHeaderElements + bucket.begin, kHeaderElements + bucket.end};
  }
  // Every rank needs the header, so with a reduce-scatter it is all-reduced separately. Otherwise
  // it joins the last bucket, as it does with DeviceBf16Codec, which all-reduces the header
  // together with the small tensors.
  if (!isSharded_ || usesDeviceCodec) buckets_.back().begin = 0;
}

bool GradientBuffer::isStagedThroughHost() const {
  return isOnGpu_ && comm_.size() > 1 && (hostReducer_ || !comm_.isStreamOrdered());
}

void GradientBuffer::beginStep() {
  if (sharedMemory_) comm_.waitForPeerRelease();
  startedBucketCount_ = 0;
}

void GradientBuffer::reduceNextBucket(Stream stream) {
  const size_t index = startedBucketCount_++;
  const IndexRange bucket = buckets_[index];
  if (deviceCodec_) {
    deviceCodec_->startBucket(index);
  } else if (hostReducer_) {
    comm_.runOnHost(data_[bucket], stream, [this, offset = bucket.begin](TypedSpan values) {
      isSharded_ ? hostReducer_->reduceScatter(values, offset)
                 : hostReducer_->allReduce(values, offset);
    });
  } else if (isSharded_) {
    comm_.reduceScatter(data_[bucket], Reduction::Sum, stream,
                        {bucket.begin - kHeaderElements, data_.count - kHeaderElements});
  } else {
    comm_.allReduce(data_[bucket], Reduction::Sum, stream);
  }
}

std::span<GradientSegment> GradientBuffer::finishReduce() {
  if (sharedMemory_) {
    comm_.allReduceZeroCopy(data_, segments_);
    return segments_;
  }
  // On the CPU no computation remains to overlap, so reduce on this thread and avoid the handoff to
  // the background thread.
  const Stream stream = isOnGpu_ ? Stream::Comm : Stream::Compute;
  if (!isOnGpu_) comm_.waitForCommStream();
  while (startedBucketCount_ < buckets_.size()) reduceNextBucket(stream);
  const TypedSpan header = data_[{0, kHeaderElements}];
  if (buckets_.back().begin > 0) comm_.allReduce(header, Reduction::Sum, stream);
  if (deviceCodec_) deviceCodec_->finish();
  checksAbort_&& comm_.isStreamOrdered() ? comm_.enqueueAbortCheck() : comm_.waitForCommStream();
  if (hostReducer_) hostReducer_->commit();

  segments_.assign({{.first = isSharded_ ? header : data_}});
  if (isSharded_) {
    const TypedSpan gradient = data_[{kHeaderElements, data_.count}];
    const IndexRange shard = getEvenRange(gradient.count, comm_.rank(), comm_.size());
    segments_.push_back({kHeaderElements + shard.begin, gradient[shard]});
  }
  return segments_;
}

void GradientBuffer::release() {
  if (sharedMemory_) comm_.releaseViews();
  if (deviceCodec_) deviceCodec_->recordStepTelemetry();
}

void copyOnDevice(Device& device, ConstBytes source, void* destination) {
  if (source.empty()) return;
  if (Accelerator* gpu = device.accelerator()) {
    return gpu->enqueueCopy(Stream::Compute, source, destination);
  }
  std::memcpy(destination, source.data(), source.size());
}

}  // namespace lockstep
