#pragma once

#include <atomic>

#include "coordinator/job.h"
#include "http/server.h"

namespace lockstep {

// A coordinator URL is the service's URL, this prefix, the job's UID and the request's route.
constexpr std::string_view kCoordinatorPathPrefix = "/coordinator/";

using JobHandle = std::shared_ptr<Job>;

// Holds the jobs that this `lockstep serve` process controls, and routes their pods' requests to
// them. Thread-safe.
class JobTable {
 public:
  // Handles a pod's file request. The string is the part of the path that follows the job's UID.
  using FileHandler = std::function<http::Response(Job&, const std::string&, const http::Request&)>;

  void add(const JobHandle& job) { (*jobs_.lock())[job->uid()] = job; }
  void erase(const std::string& uid);
  // Call it after adding all stored jobs. Until then pods get HTTP 503, so that none concludes that
  // its job was deleted.
  void markReady() { isReady_ = true; }
  bool isReady() const { return isReady_; }

  // Marks a stored job for which this service has not yet created a Job. Its pods get HTTP 503, and
  // retry.
  void setPendingAdoption(const std::string& uid, bool isPending);

  // Both overloads return null if there is no such job.
  JobHandle find(const std::string& uid);
  JobHandle find(const std::string& namespaceName, const std::string& name);
  std::vector<JobHandle> list(DeletionState deletionState);
  // Returns whether `predicate` holds for any job, including a deleted one.
  bool containsJob(const std::function<bool(Job&)>& predicate);

  // Returns handlers that serve the coordinator routes, and pass every other path to `fallback`.
  http::Handlers makeHandlers(const http::Handlers& fallback = {},
                              const FileHandler& fileHandler = nullptr);

 private:
  Synchronized<std::map<std::string, JobHandle>> jobs_;  // The key is the job's UID.
  Synchronized<std::set<std::string>> pendingAdoption_;
  std::atomic<bool> isReady_ = false;
};

}  // namespace lockstep
