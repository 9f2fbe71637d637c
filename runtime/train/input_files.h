#pragma once

#include <sys/stat.h>

#include "protocol/messages.h"

namespace lockstep {

// Detects a change to a job's input files. Arrays, tokens and weights are memory-mapped, so a write
// to their files would change what a worker trains on. Deleting or renaming them changes nothing.
// The check functions throw an InputError that names the file.
class InputFiles {
 public:
  // Opens the files, which `paths` lists by manifest field, and computes their checksums. Construct
  // it before the files are loaded, and call finishLoading() afterwards.
  explicit InputFiles(const std::map<std::string, std::string>& paths);

  const Checksums& checksums() const { return checksums_; }
  // Checks that each path still has the content of its checksum, and closes the CSV files, which
  // are not read again.
  void finishLoading();
  // Checks the files of the fields that start with `fieldPrefix`. Call it after reading from them
  // and before using the values. It costs one fstat for each file, and recomputes a file's checksum
  // only if its Stamp has changed.
  void checkUnchanged(std::string_view fieldPrefix);
  // Recomputes and checks the checksums of all open spec.data files. Unlike checkUnchanged, it
  // detects a write that leaves the timestamps unchanged, such as one through mmap or from another
  // NFS client.
  void verifyChecksums() const;

 private:
  // The device, inode, size and status change time of a file.
  using Stamp = std::tuple<dev_t, ino_t, off_t, time_t, int64_t>;

  struct File {
    std::string field;
    std::string path;
    FileDescriptor descriptor;
    Stamp stamp;
  };

  static Stamp readStamp(const FileDescriptor& descriptor);
  static std::string computeChecksum(const File& file);
  void verifyChecksum(const File& file) const;
  void checkUnchanged(File& file) const;

  std::vector<File> files_;
  Checksums checksums_;
};

}  // namespace lockstep
