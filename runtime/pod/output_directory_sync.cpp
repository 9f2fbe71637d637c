#include "pod/output_directory_sync.h"

#include "base/error.h"
#include "base/log.h"
#include "protocol/file_names.h"
#include "protocol/symbolic_links.h"

namespace lockstep {
namespace {

std::string getResultRoute(const std::string& name) {
  return std::string(kResultRoute) + http::percentEncode(name);
}

}  // namespace

OutputDirectorySync::OutputDirectorySync(const http::Endpoint& coordinator, Path directory)
    : client_(coordinator),
      directory_(std::move(directory)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

Path OutputDirectorySync::getTemporaryFile() const {
  makeDirectory(directory_ / kStagingDirectory);
  return directory_ / kStagingDirectory / "transfer";
}

void OutputDirectorySync::downloadAll() {
  const Path index = getTemporaryFile();
  if (!client_.downloadFile(getResultRoute(""), index))
    throw Unavailable("the service did not return the list of result files");
  const auto files = decode<FileListing>(readText(index, size_t{64} << 20));
  for (const auto& [name, version] : scanFiles()) {
    const Path file = directory_ / name;
    std::filesystem::remove(version.linkTarget.empty() ? file : Path(file).replace_extension());
  }
  for (const auto& [name, bytes] : files) {
    makeDirectory((directory_ / name).parent_path());
    client_.downloadFile(getResultRoute(name), directory_ / name);
  }
  for (const auto& [name, target] : listFilesAndLinks(directory_).links) {
    if (!std::filesystem::remove(directory_ / (name + kLinkFileSuffix))) continue;
    // Another pod may have uploaded a directory of the same name, which is kept.
    std::error_code notEmpty;
    if (is_directory(directory_ / name, notEmpty) &&
        !std::filesystem::remove(directory_ / name, notEmpty))
      continue;
    if (!target.empty()) createOutputLink(directory_, name, target);
  }
  uploaded_ = lastSeen_ = scanFiles();
}

std::map<std::string, OutputDirectorySync::FileVersion> OutputDirectorySync::scanFiles() const {
  std::map<std::string, FileVersion> files;
  const OutputListing listing = listFilesAndLinks(directory_);
  for (const auto& [name, target] : listing.links) {
    if (!target.empty() && isCommandOutput(name)) files[name + kLinkFileSuffix].linkTarget = target;
  }
  for (const auto& [name, bytes] : listing.files) {
    std::error_code error;
    const auto written = std::filesystem::last_write_time(directory_ / name, error);
    if (!error && isCommandOutput(name)) files[name] = {bytes, written};
  }
  return files;
}

// Returns false if the file no longer has this version.
bool OutputDirectorySync::uploadFile(const std::string& name, const FileVersion& version) {
  // Upload a copy: the upload memory-maps the file, and would get SIGBUS if the command truncated
  // it.
  const Path copy = getTemporaryFile();
  std::error_code error;
  bool isCurrent = true;
  if (version.linkTarget.empty()) {
    copy_file(directory_ / name, copy, std::filesystem::copy_options::overwrite_existing, error);
    if (error && std::filesystem::exists(directory_ / name)) {
      throw Unavailable("cannot copy {} for upload: {}", name, error.message());
    }
    isCurrent = !error && last_write_time(directory_ / name, error) == version.writeTime;
  } else {
    OutputFile(copy).write(version.linkTarget);
  }
  if (isCurrent) client_.uploadFile(getResultRoute(name), copy);
  std::filesystem::remove(copy, error);
  return isCurrent;
}

// Unless `haveProcessesExited`, this skips a file that has changed since the last scan, because it
// may be partially written.
void OutputDirectorySync::uploadChanges(bool haveProcessesExited) {
  const auto now = scanFiles();
  for (const auto& [name, version] : now) {
    const auto isIn = [&](const auto& files) {
      return files.contains(name) && files.at(name) == version;
    };
    if (isIn(uploaded_) || !(haveProcessesExited || isIn(lastSeen_))) continue;
    if (uploadFile(name, version)) uploaded_[name] = version;
  }
  // Propagate deletions only after all uploads, since a new file may replace the deleted one.
  const bool isAllUploaded = std::ranges::includes(uploaded_, now);
  std::erase_if(uploaded_, [&](const auto& file) {
    return isAllUploaded && !now.contains(file.first) &&
           client_.tryDeleteFile(getResultRoute(file.first));
  });
  lastSeen_ = now;
}

void OutputDirectorySync::run(const std::stop_token& stop) try {
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested()) {
    changed_.wait_for(lock, stop, 1s,
                      [&] { return downloadTask_.isPending() || flushTask_.isPending(); });
    const Task downloadTask = downloadTask_;
    const Task flushTask = flushTask_;
    lock.unlock();
    downloadTask.isPending() ? downloadAll() : uploadChanges(flushTask.isPending());
    lock.lock();
    if (!downloadTask.isPending()) flushTask_.completedAttempt = flushTask.requestedAttempt;
    downloadTask_.completedAttempt = downloadTask.requestedAttempt;
  }
} catch (const std::exception& error) {
  logLine("lockstep-pod: cannot synchronize the results with the service: {}", error.what());
  std::_Exit(EXIT_FAILURE);
}

bool OutputDirectorySync::isDone(Task& task, int64_t attempt) {
  const std::scoped_lock lock(mutex_);
  task.requestedAttempt = attempt;
  changed_.notify_all();
  return !task.isPending();
}

}  // namespace lockstep
