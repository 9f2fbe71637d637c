#include "reducer/gradient_reducer.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "ops/gradient_reader.h"

namespace lockstep {
namespace {

constexpr size_t kStepHeaderFloats = sizeof(StepHeader) / sizeof(float);
// In fixed point, this element of the header is nonzero if any rank had a value out of range.
constexpr size_t kOutOfRangeIndex = kHeaderElements - 1;
static_assert(kStepHeaderFloats <= kOutOfRangeIndex);

GradientBufferOptions getBufferOptions(const GradientReducerOptions& options) {
  GradientBufferOptions buffer = options.buffer;
  buffer.type = options.maxFixedPointTerms > 0 ? DType::I64 : DType::F32;
  return buffer;
}

template <typename T>
T sumHeaderAddends(ConstBytes addends, size_t index) {
  std::array<T, 2 * kHeaderElements> values;
  std::memcpy(values.data(), addends.data(), sizeof values);
  return values[index] + values[kHeaderElements + index];
}

}  // namespace

GradientReducer::GradientReducer(Communicator& comm, Device& device,
                                 const GradientReducerOptions& options)
    : comm_(comm),
      headerComm_(options.headerComm),
      device_(device),
      fixedPointLimit_(0x1p62F / kFixedPointScale /
                       static_cast<float>(std::max<size_t>(options.maxFixedPointTerms, 1))),
      slots_(device, device.slotCount()),
      buffer_(comm, device, getBufferOptions(options)),
      floats_(isFixedPoint() ? floatBuffer_.emplace(device, buffer_.data().count).data()
                             : reinterpret_cast<float*>(buffer_.data().data)) {
  if (headerComm_ != nullptr) headerAddends_.emplace(device, sizeof(Slot::addends));
}

// Abort first: freeing device memory synchronizes with the device, which may be blocked in a
// collective.
GradientReducer::~GradientReducer() {
  if (pendingStepCount_ > 0) comm_.abortAndWait();
}

void GradientReducer::prepare(size_t slot, const StepHeader& localHeader) {
  slot_ = slot;
  slots_[slot].localHeader = localHeader;
  ++pendingStepCount_;
}

void GradientReducer::begin(bool overlap) {
  buffer_.beginStep();
  if (isFixedPoint()) device_.fillZero(buffer_.data().data, kHeaderElements * sizeof(int64_t));
  device_.copyToDeviceAsync(asWritableBytes(slots_[slot_].localHeader), floats_);
  overlap_ = overlap;
  microBatchCount_ = 0;
}

WriteMode GradientReducer::beginMicroBatch(bool isLast) {
  isLastMicroBatch_ = isLast;
  readyFrom_ = buffer_.data().count;
  ++microBatchCount_;
  return microBatchCount_ == 1 || isFixedPoint() ? WriteMode::Overwrite : WriteMode::Accumulate;
}

void GradientReducer::addInFixedPoint(IndexRange range) {
  if (range.size() == 0) return;
  auto* sums = reinterpret_cast<int64_t*>(buffer_.data().data);
  device_.ops().toFixedPoint({floats_ + range.begin, range.size()}, fixedPointLimit_,
                             sums + range.begin,
                             microBatchCount_ == 1 ? WriteMode::Overwrite : WriteMode::Accumulate,
                             sums + kOutOfRangeIndex);
}

void GradientReducer::markReadyFrom(size_t offset) {
  const size_t begin = kHeaderElements + offset;
  if (isFixedPoint()) {
    addInFixedPoint({begin, readyFrom_});
    if (offset == 0) {
      addInFixedPoint({0, kStepHeaderFloats});
      device_.fillZero(floats_, sizeof(StepHeader));
    }
  }
  readyFrom_ = begin;
  if (!overlap_ || !isLastMicroBatch_) return;
  // The last bucket is left to finish(), since no computation remains to overlap it.
  const std::span<const IndexRange> buckets = buffer_.buckets();
  while (buffer_.startedBucketCount() + 1 < buckets.size() &&
         buckets[buffer_.startedBucketCount()].begin >= begin) {
    buffer_.startBucket();
  }
}

void GradientReducer::contributeZeros() {
  beginMicroBatch(/*isLast=*/true);
  device_.fillZero(gradient(), localBuffer().subspan(kHeaderElements).size_bytes());
  markReadyFrom(0);
}

void GradientReducer::waitForBackward() {
  if (buffer_.isStagedThroughHost()) comm_.synchronize();
}

void GradientReducer::saveHeader(const GradientSegment& header) {
  const size_t bytes = header.first.bytes().size();
  const Bytes addends = Bytes(slots_[slot_].addends).first(2 * bytes);
  if (headerComm_ == nullptr) {
    device_.copyToHostAsync(header.first.data, addends.first(bytes));
    if (header.second != nullptr) device_.copyToHostAsync(header.second, addends.last(bytes));
    return;
  }
  std::byte* onDevice = headerAddends_->data();
  device_.fillZero(onDevice, addends.size());
  if (comm_.rank() == 0) {
    copyOnDevice(device_, header.first.bytes(), onDevice);
    if (header.second != nullptr) copyOnDevice(device_, {header.second, bytes}, onDevice + bytes);
  }
  headerComm_->allReduce({onDevice, 2 * kHeaderElements, header.first.type}, Reduction::Sum,
                         Stream::Compute);
  device_.copyToHostAsync(onDevice, addends);
}

ReducedGradient GradientReducer::finish() {
  std::span<GradientSegment> segments = buffer_.finishReduce();
  GradientSegment& first = segments.front();
  saveHeader(first[{0, kHeaderElements}]);
  first = first[{kHeaderElements, first.first.count}];
  if (first.first.count == 0) segments = segments.subspan(1);
  for (GradientSegment& segment : segments) segment.offset -= kHeaderElements;
  return {segments, comm_.corruptFlag()};
}

ReduceResult GradientReducer::release(size_t slot) {
  --pendingStepCount_;
  buffer_.release();
  const ConstBytes addends = slots_[slot].addends;
  std::array<float, kStepHeaderFloats> header{};
  for (size_t i = 0; i < header.size(); ++i) {
    header[i] = isFixedPoint() ? toFloat(sumHeaderAddends<int64_t>(addends, i))
                               : sumHeaderAddends<float>(addends, i);
  }
  return {std::bit_cast<StepHeader>(header),
          !isFixedPoint() || sumHeaderAddends<int64_t>(addends, kOutOfRangeIndex) == 0};
}

}  // namespace lockstep
