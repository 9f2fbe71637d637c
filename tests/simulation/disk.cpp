#include "protocol/file_names.h"
#include "results/publishing.h"
#include "simulation/world.h"

namespace lockstep::simulation {

FileListing Disk::listFiles() const {
  FileListing listing;
  for (const auto& [path, file] : files) {
    if (file.state.step >= 0) listing.emplace(path, 1);
  }
  return listing;
}

void Disk::applyFileOps(const FileOps& operations) {
  for (const FileOp& operation : operations) {
    const auto source = files.extract(operation.name);
    if (operation.kind == FileOp::Kind::Remove) continue;
    require(operation.kind == FileOp::Kind::Move && source, "only an existing file is moved");
    files[operation.text] = source.mapped();
  }
}

StateVersion Disk::getLatestCheckpoint() const {
  return findLatestCheckpoint(listFiles());
}

std::string Disk::getStagedPath(const std::string& name) {
  return (Path(kStagingDirectory) / name).lexically_normal();
}

}  // namespace lockstep::simulation
