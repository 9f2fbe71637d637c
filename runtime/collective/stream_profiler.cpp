#include "collective/stream_profiler.h"

namespace lockstep {

StreamProfiler::StreamProfiler(Accelerator& device, Telemetry* telemetry)
    : device_(device),
      telemetry_(telemetry),
      intervals_(device, device.slotCount() * kMaxTimedEntries) {}

std::vector<StreamProfiler::Entry> StreamProfiler::recordStep(
    size_t slot, const std::function<void()>& enqueueStep) {
  entries_.clear();
  slot_ = slot;
  try {
    enqueueStep();
  } catch (...) {
    slot_.reset();
    throw;
  }
  slot_.reset();
  return entries_;
}

Duration StreamProfiler::reportStep(size_t slot, std::span<const Entry> entries) const {
  Duration blockedTime{};
  for (size_t i = 0; i < entries.size(); ++i) {
    const auto [begin, end] =
        i < kMaxTimedEntries ? intervals_[slot * kMaxTimedEntries + i] : Interval();
    const Duration duration = (end - begin) * 1ns;
    recordTelemetry(entries[i], duration);
    if (entries[i].blocksCompute) blockedTime += duration;
  }
  return blockedTime;
}

void StreamProfiler::measure(const Entry& entry, const std::function<void()>& enqueue) {
  if (!slot_) {
    enqueue();
    return recordTelemetry(entry, {});
  }
  const size_t index = entries_.size();
  entries_.push_back(entry);
  if (index >= kMaxTimedEntries) return enqueue();
  Interval& interval = intervals_[*slot_ * kMaxTimedEntries + index];
  const Stream stream = entry.operation ? Stream::Comm : Stream::Compute;
  device_.writeTimestamp(stream, &interval.beginNanoseconds);
  enqueue();
  device_.writeTimestamp(stream, &interval.endNanoseconds);
}

void StreamProfiler::joinCommStream() {
  measure({.blocksCompute = true}, [this] { device_.streamWait(Stream::Comm, Stream::Compute); });
}

void StreamProfiler::recordTelemetry(const Entry& entry, Duration duration) const {
  if (telemetry_ == nullptr || !entry.operation) return;
  OperationCounters& counters = telemetry_->getCounters(BackendKind::Nccl, *entry.operation);
  counters.durations.observe(duration);
  counters.bytesSent.add(entry.bytesSent);
}

}  // namespace lockstep
