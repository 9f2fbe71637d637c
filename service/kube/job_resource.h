#pragma once

#include <deque>
#include <mutex>

#include "base/token_bucket.h"
#include "controller/platform.h"
#include "kube/api_server.h"

namespace lockstep::kube {

// This annotation names the upload (a directory of input files that a client has sent to the
// operator) against which a job's relative paths are resolved.
constexpr const char* kUploadAnnotation = "lockstep.dev/upload";

// Returns the manifest of a TrainingJob. Throws an InputError if it is invalid.
Manifest parseManifest(const Json& resource);
std::string getUploadName(const Json& resource);
// Returns the stored state of a TrainingJob, without its secret. Throws a Json::exception if
// status.record lacks a required key.
JobRecord readJobRecord(const Json& resource);
// Sets the status of an invalid TrainingJob, which no controller will run, to Failed.
void markRejected(ApiServer& api, const Json& resource, const std::string& cause);

// Persists a job in its TrainingJob resource, with the controller's state in status.record. After
// the resource is deleted, writes succeed and do nothing. Thread-safe.
class JobResource {
 public:
  // Throws an InputError if the manifest is invalid, and another std::exception if this release
  // cannot read status.record.
  JobResource(ApiServer& api, const Json& resource);

  // Returns the record as it was at construction, without the secret.
  const JobRecord& initialRecord() const { return initial_; }
  const std::string& upload() const { return upload_; }
  bool hasStartedTraining();

  // Writes `generation`, a rendezvous round, to status.record immediately. Throws StoreUnavailable
  // if the write fails.
  void storeGeneration(const Generation& generation);
  void setState(const ControllerState& state, const JobStatus& status);
  void setStatus(const JobStatus& status);
  // Writes state and phase changes immediately, and progress updates every few seconds. Returns
  // false if the write failed and must be retried.
  bool flush();

  void addEvent(bool isWarning, const std::string& reason, const std::string& message);
  void sendEvents();

 private:
  void writeStatus(const Generation& generation, int64_t revision);
  void refreshResourceVersion();

  ApiServer& api_;
  const JobRecord initial_;
  const std::string upload_;
  const std::string path_;
  const std::string writerId_;

  std::mutex mutex_;
  std::string resourceVersion_;
  std::string storedRecord_;
  Generation generation_;  // The latest rendezvous round; not metadata.generation.
  // The metadata.generation (spec revision) with which generation_ was formed.
  int64_t revisionOfGeneration_ = 0;
  ControllerState state_;
  JobStatus status_;
  bool isDirty_ = false;
  bool hasUnwrittenProgress_ = false;
  bool isDeleted_ = false;
  TimePoint lastWrite_;
  std::optional<TimePoint> otherWriterSeenAt_;

  Synchronized<std::deque<Json>> events_;
  TokenBucket eventRateLimiter_{0.1, 25};  // The lock of events_ guards it.
};

}  // namespace lockstep::kube
