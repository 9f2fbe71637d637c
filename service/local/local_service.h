#pragma once

#include <limits>

#include "coordinator/artifact_store.h"
#include "coordinator/job_table.h"
#include "coordinator/storage_check.h"
#include "local/local_platform.h"

namespace lockstep {

// Runs jobs on this machine. Failures throw an InputError. Thread-safe.
class LocalService {
 public:
  struct Options {
    // Holds the job database and the job directories. If `artifacts` is null, nothing is persisted,
    // and the pods exit with this process.
    const ArtifactStore* artifacts = nullptr;
    std::string podWrapper;
    int maxWorkers = std::numeric_limits<int>::max();
  };

  explicit LocalService(Options options);

  // Returns the URL at which running pods expect the service, or nullopt if no pod is running.
  std::optional<std::string> findExpectedUrl();
  // Returns the port at which surviving pods expect the service, or `requestedPort` if there are
  // none. Throws an InputError if they expect a different address or port.
  int choosePort(const std::string& address, int requestedPort);
  // Adopts the stored jobs and their running pods. The caller must serve `jobs().makeHandlers()` at
  // `url`.
  void start(const std::string& url);
  JobTable& jobs() { return jobs_; }
  // After this call, no pod is started and no pod exit counts as a failure. It may be called before
  // start().
  void beginShutdown() { shutdown_.request_stop(); }
  // Sends SIGTERM to every pod.
  void terminatePods();

  // Performs those checks of create() that need no input file, and throws if one fails.
  void checkCapacity(const Manifest& manifest, const JobSize& size) const;
  // Creates a job, or returns null if the name exists. If `directory` is empty, the job gets one in
  // the artifact store. If `fresh` is true, earlier output is archived instead of resumed.
  JobHandle create(const Manifest& manifest, const Path& directory = {}, bool fresh = false);
  void patch(Job& job, const std::string& mergePatch);
  // Stops the job and frees its name. Its results are kept unless `deletionState` is Purged.
  void remove(Job& job, DeletionState deletionState);
  // Deletes jobs whose TTL has expired, and removes purged jobs that have stopped. Call it
  // periodically.
  void collectGarbage();

 private:
  Path getJobDirectory(const JobRecord& record) const;
  void checkWorkerQuota(const JobSpec& spec) const;
  Path findResumeFromDirectory(const Manifest& manifest, const Path& directory) const;
  // Returns the preprocessing of the checkpoint that a new CSV job in `directory` would start from.
  StoredPreprocessing findCsvPreprocessing(const Manifest& manifest, const Path& directory,
                                           bool fresh) const;
  void applyResumeFrom(const JobRecord& record, const Path& directory) const;
  std::unique_ptr<Platform> makePlatform(const JobRecord& record, const Path& directory);
  void purge(const Job& job);

  Options options_;
  std::string url_;
  JobDatabase database_;
  WorkerQuota quota_;
  std::mutex changeMutex_;  // Serializes job changes. Heartbeats never wait for it.
  std::stop_source shutdown_;
  JobTable jobs_;
};

}  // namespace lockstep
