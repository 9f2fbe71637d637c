#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/file.h"

// The coordinator plans changes to an output directory from a listing, as a sequence of FileOps. It
// applies them itself, or sends them to a pod if the directory is on a PVC.

namespace lockstep {

// Maps each file's path, relative to the output directory, to its size in bytes.
using FileListing = std::map<std::string, uint64_t>;

// An idempotent file operation: it is safe to apply it twice, or late.
struct FileOp {
  // The integer values are part of the wire format.
  enum class Kind : uint8_t { Move, MoveIfAbsent, Remove, Replace, WriteAt };

  Kind kind = Kind::Remove;
  std::string name;
  std::string text;  // The destination of a move, or the content to write.
  uint64_t offset = 0;
};

using FileOps = std::vector<FileOp>;

// The state of an output directory on a PVC, as read by a pod.
struct PvcListing {
  FileListing files;
  std::string jobMetadata;  // The content of job.json.
};

// Lists the files that Lockstep writes, which are those under kOutputEntries.
FileListing listOutputFiles(const Path& directory);
// Returns true for the staging directory, where files are written before they are moved to their
// final names, and for the temporary files of Lockstep's outputs.
bool isTemporaryPath(const Path& name);
// Lists all files at any depth, including those that a command wrote. It skips symbolic links, the
// staging directory and Lockstep's temporary files. If `links` is not null, the names of the
// symbolic links are appended to it.
FileListing listFilesRecursively(const Path& directory, std::vector<std::string>* links = nullptr);
// Returns true if `name` is a normalized path inside the output directory that is not reserved for
// Lockstep.
bool isCommandOutput(const Path& name);
PvcListing readPvcListing(const Path& directory);
// Applies `fileOps` in order. Returns false if the source of a Move is missing, and throws
// InputError for an I/O error.
bool applyFileOps(const Path& directory, const FileOps& fileOps);

}  // namespace lockstep
