#include "telemetry/exposition.h"

#include <limits>

#include <prometheus/text_serializer.h>

namespace lockstep {

using prometheus::ClientMetric;

void Exposition::addHistogram(const char* name, const char* help,
                              const DurationHistogram& durations, const Labels& labels) {
  ClientMetric::Histogram& histogram =
      addMetric(name, help, prometheus::MetricType::Histogram, labels).histogram;
  for (size_t bucket = 0; bucket < DurationHistogram::kBucketCount; ++bucket) {
    histogram.sample_count += durations.counts[bucket].get();
    histogram.bucket.push_back(
        {histogram.sample_count, toSeconds(DurationHistogram::getUpperBound(bucket))});
  }
  histogram.bucket.back().upper_bound = std::numeric_limits<double>::infinity();
  histogram.sample_sum = durations.totalSeconds();
}

std::string Exposition::serialize() const {
  std::vector<prometheus::MetricFamily> families;
  families.reserve(families_.size());
  for (const auto& [name, family] : families_) families.push_back(family);
  return prometheus::TextSerializer().Serialize(families);
}

ClientMetric& Exposition::addMetric(const char* name, const char* help, prometheus::MetricType type,
                                    const Labels& labels) {
  const auto family = families_.try_emplace(name, prometheus::MetricFamily{name, help, type});
  ClientMetric& metric = family.first->second.metric.emplace_back();
  metric.label = commonLabels_;
  metric.label.insert(metric.label.end(), labels.begin(), labels.end());
  return metric;
}

}  // namespace lockstep
