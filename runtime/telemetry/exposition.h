#pragma once

#include <map>
#include <string>
#include <vector>

#include <prometheus/metric_family.h>

#include "telemetry/telemetry.h"

namespace lockstep {

// Builds a response in the Prometheus text exposition format.
class Exposition {
 public:
  using Labels = std::vector<prometheus::ClientMetric::Label>;
  static constexpr const char* kContentType = "text/plain; version=0.0.4";

  // Adds `labels` to every series that is added after this call.
  void setCommonLabels(Labels labels) { commonLabels_ = std::move(labels); }

  template <typename Number>
  void addCounter(const char* name, const char* help, Number value, const Labels& labels = {}) {
    addMetric(name, help, prometheus::MetricType::Counter, labels).counter.value =
        static_cast<double>(value);
  }

  template <typename Number>
  void addGauge(const char* name, const char* help, Number value, const Labels& labels = {}) {
    addMetric(name, help, prometheus::MetricType::Gauge, labels).gauge.value =
        static_cast<double>(value);
  }

  void addHistogram(const char* name, const char* help, const DurationHistogram& durations,
                    const Labels& labels = {});

  std::string serialize() const;

 private:
  prometheus::ClientMetric& addMetric(const char* name, const char* help,
                                      prometheus::MetricType type, const Labels& labels);

  Labels commonLabels_;
  std::map<std::string, prometheus::MetricFamily> families_;
};

}  // namespace lockstep
