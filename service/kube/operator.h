#pragma once

#include "coordinator/artifact_store.h"
#include "coordinator/job_table.h"
#include "kube/pod_cache.h"
#include "kube/pod_manifest.h"
#include "kube/watch.h"

namespace lockstep::kube {

// Runs a lockstep::Job (not a batch/v1 Job) for each TrainingJob in the cluster. Thread-safe.
class Operator {
 public:
  // Each job's secret is derived from `key` and the job's UID.
  Operator(ApiServer& api, ArtifactStore& artifacts, PodDefaults defaults, std::string key);

  // Starts the watches and adopts the existing jobs. Call it after acquiring the lease.
  void start();
  JobTable& jobs() { return jobs_; }
  // Transfers uploads, checkpoints and results to and from a job's pods. Pass it to
  // `jobs().makeHandlers()`.
  http::Response serveFile(Job& job, const std::string& route, const http::Request& request);

  // Archives the stored files of namespace `name` if they belong to a deleted namespace of the same
  // name. Call it before using those files.
  void verifyNamespace(const std::string& name);
  // Schedules `directory` for removal after its job has stopped.
  void purge(const Path& directory);
  bool isPendingPurge(const Path& directory) const;
  // Enforces storage quotas, deletes jobs whose TTL has expired, and releases and purges deleted
  // jobs. Call it periodically.
  void collectGarbage();
  std::set<Path> listUploadsInUse();

 private:
  void handleWatchEvent(const Json& resource, bool isDeleted);
  void adoptJob(const Json& resource);
  void receiveStagedFile(Job& job, const std::string& name, const http::Request& request);
  http::Response sendUploadedFile(const Job& job, const Path& file);
  void failJobsOverQuota();
  Path getJobUploadDirectory(const std::string& uid);

  ApiServer& api_;
  ArtifactStore& artifacts_;
  const PodDefaults defaults_;
  const std::string key_;
  PodCache pods_;
  JobTable jobs_;
  // Maps the UID of each TrainingJob that exists, according to the watch, to its upload directory.
  Synchronized<std::map<std::string, Path>> uploadByJob_;
  std::mutex garbageCollectionMutex_;
  std::mutex namespaceMutex_;
  TimePoint nextQuotaCheck_;
  std::optional<Watch> podWatch_;
  std::optional<Watch> jobWatch_;
};

}  // namespace lockstep::kube
