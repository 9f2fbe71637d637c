#include "lockstep/data_parallel.h"

#include <algorithm>

namespace lockstep {

Replicas::Replicas(ProcessGroup& group, std::vector<ParameterView> parameters)
    : group_(&group), parameters_(std::move(parameters)) {
  for (const ParameterView& parameter : parameters_) group.broadcast(parameter.values);
}

void Replicas::averageGradients(float share) {
  average(&ParameterView::gradient, share);
}

void Replicas::averageValues(float share) {
  average(&ParameterView::values, share);
}

void Replicas::average(std::span<float> ParameterView::* part, float share) {
  // For a tensor of at least this size, a separate all-reduce is cheaper than a copy into the
  // bucket.
  constexpr size_t kMinUnbucketedSize = 16384;
  bucket_.clear();
  for (const ParameterView& parameter : parameters_) {
    const std::span<float> values = parameter.*part;
    // The mean over an empty local batch may be NaN, so it is replaced with 0.
    for (float& value : values) value = share == 0 ? 0 : value * share;
    values.size() < kMinUnbucketedSize ? bucket_.append_range(values) : group_->allReduce(values);
  }
  if (bucket_.empty()) return;
  group_->allReduce(bucket_);
  auto next = bucket_.begin();
  for (const ParameterView& parameter : parameters_) {
    const std::span<float> values = parameter.*part;
    if (values.size() >= kMinUnbucketedSize) continue;
    next = std::ranges::copy_n(next, std::ssize(values), values.begin()).in;
  }
}

}  // namespace lockstep
