#include "kube/lease.h"

#include "base/log.h"
#include "base/machine.h"

namespace lockstep::kube {
namespace {

constexpr Duration kRenewInterval = 3s;

}  // namespace

// The holder identity is the pod name, so a restarted container need not wait for its own lease to
// expire.
Lease::Lease(ApiServer& api, std::string name)
    : api_(api), name_(std::move(name)), identity_(getHostName()) {}

Lease::~Lease() {
  try {
    if (renewedAt_) writeLease("");
  } catch (const std::exception& error) {
    logLine("lockstep: cannot release the lease, so it will expire: {}", error.what());
  }
}

void Lease::fetchLease() {
  Json fetched{{"metadata", {{"name", name_}}}};
  try {
    fetched = api_.call("GET", kLeases.getObjectPath(api_.serviceNamespace(), name_));
  } catch (const http::HttpError& httpError) {
    if (httpError.status != 404) throw;
  }
  if (getField(fetched, "/spec") != getField(lease_, "/spec")) unchangedSince_ = Clock::now();
  lease_ = fetched;
}

// The write fails with a conflict if the Lease has changed since it was fetched.
void Lease::writeLease(const std::string& holder) {
  std::string now = formatTime(getUnixSeconds());
  now.insert(now.size() - 1, ".000000");
  Json desired = lease_;
  desired["spec"] = {
      {"holderIdentity", holder}, {"leaseDurationSeconds", kDuration / 1s}, {"renewTime", now}};
  lease_ = getString(lease_, "/metadata/resourceVersion").empty()
               ? api_.call("POST", kLeases.getCollectionPath(api_.serviceNamespace()), desired)
               : api_.call("PUT", kLeases.getObjectPath(api_.serviceNamespace(), name_), desired);
}

bool Lease::acquireOrRenew() {
  const TimePoint startTime = Clock::now();
  if (renewedAt_ && startTime < nextAttemptAt_) return startTime - *renewedAt_ < kRenewDeadline;
  nextAttemptAt_ = startTime + 1s;
  try {
    fetchLease();
    const std::string holder = getString(lease_, "/spec/holderIdentity");
    if (!holder.empty() && holder != identity_ && startTime - unchangedSince_ < kDuration) {
      renewedAt_.reset();
      return false;
    }
    writeLease(identity_);
    renewedAt_ = startTime;
    nextAttemptAt_ = startTime + kRenewInterval;
  } catch (const http::HttpError& httpError) {
    logLine("lockstep: cannot acquire or renew the lease {}: {}", name_, httpError.what());
  }
  return renewedAt_ && Clock::now() - *renewedAt_ < kRenewDeadline;
}

}  // namespace lockstep::kube
