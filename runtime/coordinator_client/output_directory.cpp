#include "coordinator_client/output_directory.h"

#include "protocol/file_names.h"

namespace lockstep {

OutputDirectory::OutputDirectory(OutputLocation location)
    : access_(location.access), path_(std::move(location.path)) {
  makeDirectory(path_);
}

void OutputDirectory::stage(CoordinatorClient& client, const std::string& name,
                            const FileCallback& write) const {
  const Path file = path_ / kStagingDirectory / name;
  makeDirectory(file.parent_path());
  write(file);
  if (access_ != DirectoryAccess::Remote) return;
  client.uploadFile(std::string(kStagingRoute) + name, file);
  std::filesystem::remove(file);
}

void OutputDirectory::readCheckpoint(CoordinatorClient& client, StateVersion version,
                                     const FileCallback& read) const {
  if (access_ != DirectoryAccess::Remote) return read(path_ / getCheckpointPath(version));
  const Path copy = path_ / getCheckpointName(version);
  client.downloadFile(std::string(kCheckpointRoute) + getCheckpointName(version), copy);
  read(copy);
  std::filesystem::remove(copy);
}

std::optional<PvcListing> OutputDirectory::getPvcListing() const {
  if (access_ != DirectoryAccess::Pvc) return std::nullopt;
  return readPvcListing(path_);
}

}  // namespace lockstep
