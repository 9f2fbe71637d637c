#pragma once

#include <functional>

#include "base/error.h"
#include "coordinator_client/coordinator_client.h"

namespace lockstep {

// Gives a worker access to its job's output directory, for every DirectoryAccess mode. Failures are
// reported as InputError.
class OutputDirectory {
 public:
  using FileCallback = std::function<void(const Path&)>;

  explicit OutputDirectory(OutputLocation location);

  const Path& path() const { return path_; }
  // Calls `write` to create the file `name` in the staging directory, from which the coordinator
  // publishes it. With DirectoryAccess::Remote, the file is then uploaded and removed locally.
  void stage(CoordinatorClient& client, const std::string& name, const FileCallback& write) const;
  void readCheckpoint(CoordinatorClient& client, StateVersion version,
                      const FileCallback& read) const;
  // Returns nullopt unless the directory is on a PVC.
  std::optional<PvcListing> getPvcListing() const;

  // The coordinator cannot access a directory on a PVC, so it responds with file operations for
  // the worker to apply. This resends `request` until a response has none.
  template <typename Request>
  void callAndApplyFileOps(CoordinatorClient& client, Request request) const {
    FileOpsResponse response;
    do {
      request.pvcListing = getPvcListing();
      response = client.call(request);
      if (!response.errorMessage.empty()) throw InputError("{}", response.errorMessage);
    } while (!response.fileOps.empty() && applyFileOps(path_, response.fileOps));
  }

 private:
  DirectoryAccess access_;
  Path path_;
};

}  // namespace lockstep
