#pragma once

#include "kube/api_server.h"

namespace lockstep::kube {

// Elects a leader among the operators in a namespace, using a Kubernetes Lease. Not thread-safe.
class Lease {
 public:
  // Another operator takes over only after seeing no renewal for this long, by its own clock.
  static constexpr Duration kDuration = 15s;
  // A leader that has not renewed the lease for this long must stop.
  static constexpr Duration kRenewDeadline = 10s;

  Lease(ApiServer& api, std::string name);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  // Releases the lease, so that another operator can take over immediately.
  ~Lease();

  // Acquires the lease if it is free, or renews it when due, and returns whether this process holds
  // it. Call it at least once per second.
  bool acquireOrRenew();

 private:
  void fetchLease();
  void writeLease(const std::string& holder);

  ApiServer& api_;
  std::string name_;
  std::string identity_;
  Json lease_;  // It holds the Lease object as last fetched or written.
  TimePoint unchangedSince_;
  TimePoint nextAttemptAt_;
  std::optional<TimePoint> renewedAt_;
};

}  // namespace lockstep::kube
