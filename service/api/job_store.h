#pragma once

#include <nlohmann/json.hpp>

#include "coordinator/artifact_store.h"
#include "coordinator/job_table.h"
#include "coordinator/storage_check.h"

namespace lockstep {

struct Caller {
  std::string token;
  std::string namespaceName;
};

struct JobView {
  Json resource;  // It includes the status.
  Path directory;
};

// Gives the REST API access to the jobs on this machine or in a Kubernetes cluster, with the
// caller's permissions. A rejected request throws an HTTP error, or an InputError for an invalid
// manifest. Thread-safe.
class JobStore {
 public:
  virtual ~JobStore() = default;

  virtual JobTable& table() = 0;
  virtual bool authenticate(const std::string& token) = 0;

  virtual void checkUploadPermission(const Caller& caller) = 0;
  // Returns the directory against which a manifest's relative paths are resolved. `upload` names
  // the directory of input files that the client has uploaded, or is empty if there is none.
  virtual Path getInputDirectory(const Caller& caller, const std::string& upload) = 0;
  // Throws what create() would throw, as far as that is known without the job's input files.
  virtual void validate(const Caller& caller, const Manifest& manifest, const JobSize& size) = 0;
  virtual Json create(const Caller& caller, const Manifest& manifest,
                      const std::string& upload) = 0;

  // With DeletionState::Active these functions return jobs, and `key` is a name. Otherwise they
  // return the results of deleted jobs, and `key` is a UID.
  virtual std::vector<Json> list(const Caller& caller, DeletionState deletionState) = 0;
  virtual std::optional<JobView> find(const Caller& caller, DeletionState deletionState,
                                      const std::string& key) = 0;

  virtual Json patch(const Caller& caller, const JobView& job, const std::string& mergePatch) = 0;
  // Begins stopping the job, and sets its deletion state to `to`. `from` is the deletion state that
  // was passed to find().
  virtual void remove(const Caller& caller, const JobView& job, DeletionState from,
                      DeletionState to) = 0;

  // Removes the jobs that are purged, or whose ttlSecondsAfterFinished has elapsed. Call it
  // periodically.
  virtual void collectGarbage() = 0;
  virtual std::set<Path> listUploadsInUse() = 0;
};

Json makeResource(const Manifest& manifest, const std::string& uid, const JobStatus& status);

}  // namespace lockstep
