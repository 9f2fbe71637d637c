#pragma once

#include <set>

#include "base/file.h"
#include "base/synchronized.h"
#include "http/message.h"

namespace lockstep {

// Stores job results and uploads in the state directory of `lockstep serve`, by namespace. An
// upload is a flat directory of a job's input files, whose name the client chooses. A name that
// could escape its directory causes an InputError. Thread-safe.
class ArtifactStore {
 public:
  ArtifactStore(Path root, std::optional<uint64_t> namespaceQuota);

  const Path& root() const { return root_; }
  Path getJobDirectory(const std::string& namespaceName, const std::string& name,
                       const std::string& uid) const;
  std::vector<Path> listJobDirectories(const std::string& namespaceName) const;
  // Returns the directory of the latest job named `name`, other than `excluded`. If there is no
  // such job, the returned path has no job.json.
  Path findLatestJobDirectory(const std::string& namespaceName, const std::string& name,
                              const Path& excluded) const;
  Path getUploadDirectory(const std::string& namespaceName, const std::string& upload) const;

  // Stores the body of `request` as the immutable file `name` in `directory`, within the
  // namespace's quota. Throws an HTTP error on failure.
  void receiveFile(const std::string& namespaceName, const Path& directory, const std::string& name,
                   const http::Request& request);

  // Records that the files of `namespaceName` belong to the namespace with this `uid`. The files of
  // any earlier namespace with that name move to deleted-namespaces/, which no request can reach.
  // If no UID was recorded before, only the files that are older than `creationTime` move. Calls
  // for one name must not overlap.
  void assignNamespace(const std::string& namespaceName, const std::string& uid,
                       std::chrono::sys_seconds creationTime) const;

  std::set<std::string> listNamespaces() const;
  uint64_t computeStoredBytes(const std::string& namespaceName) const;
  std::optional<uint64_t> namespaceQuota() const { return namespaceQuota_; }

  // Removes the partial uploads that an earlier service process left behind.
  void removePartialUploads() const;
  // Removes each upload that is not in `inUse` and has not been modified for 24 hours.
  void removeUploadsExcept(const std::set<Path>& inUse) const;

 private:
  class PartialUpload;

  struct QuotaUsage {
    int partialUploadCount = 0;
    uint64_t stored = 0;
    uint64_t reserved = 0;
  };

  Path root_;
  std::optional<uint64_t> namespaceQuota_;
  Synchronized<std::map<std::string, QuotaUsage>>
      quotaUsage_;  // It has an entry for each namespace with an upload in progress.
};

// Removes a job's directory, and also its parent (named after the job) if that becomes empty.
void removeJobDirectory(const Path& directory);

// Returns a function that reads the next chunk of `file`. The chunk is empty at the current end of
// the file.
std::function<std::string()> makeChunkReader(const Path& file);
http::Response makeFileResponse(const Path& file);

}  // namespace lockstep
