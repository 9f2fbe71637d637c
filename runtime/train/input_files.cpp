#include "train/input_files.h"

#include "base/checksum.h"
#include "base/error.h"

namespace lockstep {

InputFiles::InputFiles(const std::map<std::string, std::string>& paths) {
  for (const auto& [field, path] : paths) {
    FileDescriptor descriptor = withContext(field, [&] { return openRegularFile(path); });
    const Stamp stamp = readStamp(descriptor);
    files_.push_back({field, path, std::move(descriptor), stamp});
    checksums_[field] = computeChecksum(files_.back());
  }
}

InputFiles::Stamp InputFiles::readStamp(const FileDescriptor& descriptor) {
  struct stat status{};
  checkSyscall(fstat(descriptor.get(), &status), "fstat");
  return {status.st_dev, status.st_ino, status.st_size, status.st_ctim.tv_sec,
          status.st_ctim.tv_nsec};
}

std::string InputFiles::computeChecksum(const File& file) {
  return Checksum().add(Mapping::fromFile(file.descriptor, /*writable=*/false).bytes()).toHex();
}

void InputFiles::verifyChecksum(const File& file) const {
  if (computeChecksum(file) == checksums_.at(file.field)) return;
  throw InputError("{} ({}) has changed since the job began; restore it to resume the job",
                   file.field, file.path);
}

// The kernel updates the change time before it writes, so a reader that has seen new data also sees
// a new stamp.
void InputFiles::checkUnchanged(File& file) const {
  const Stamp stamp = readStamp(file.descriptor);
  if (stamp == file.stamp) return;
  verifyChecksum(file);
  file.stamp = stamp;
}

void InputFiles::finishLoading() {
  for (File& file : files_) {
    file.descriptor = withContext(file.field, [&] { return openRegularFile(file.path); });
    checkUnchanged(file);
  }
  std::erase_if(files_, [](const File& file) { return file.field.ends_with(".csv"); });
}

void InputFiles::checkUnchanged(std::string_view fieldPrefix) {
  for (File& file : files_) {
    if (file.field.starts_with(fieldPrefix)) checkUnchanged(file);
  }
}

void InputFiles::verifyChecksums() const {
  for (const File& file : files_) {
    if (file.field.starts_with("spec.data.")) verifyChecksum(file);
  }
}

}  // namespace lockstep
