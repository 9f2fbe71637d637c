#include "telemetry/telemetry.h"

namespace lockstep {

void DurationHistogram::observe(Duration duration) {
  size_t bucket = 0;
  while (bucket + 1 < kBucketCount && duration > getUpperBound(bucket)) ++bucket;
  counts[bucket].add(1);
  totalNanoseconds.add(duration / 1ns);
}

uint64_t DurationHistogram::count() const {
  uint64_t total = 0;
  for (const auto& bucket : counts) total += bucket.get();
  return total;
}

CommunicationTotals Telemetry::getCommunicationTotals() const {
  CommunicationTotals totals;
  for (const auto& backend : collectives) {
    for (const OperationCounters& counters : backend) {
      totals.operations += counters.durations.count();
      totals.bytes += counters.bytesSent.get();
      totals.seconds += counters.durations.totalSeconds();
    }
  }
  return totals;
}

std::array<double, kStepPhaseNames.size()> Telemetry::getPhaseSeconds() const {
  std::array<double, kStepPhaseNames.size()> seconds{};
  for (size_t phase = 0; phase < seconds.size(); ++phase) {
    seconds[phase] = toSeconds(phaseNanoseconds[phase].get() * 1ns);
  }
  return seconds;
}

}  // namespace lockstep
