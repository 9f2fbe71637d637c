#include "pod/working_directory.h"

#include <sys/stat.h>
#include <unistd.h>

#include <ranges>

#include "base/error.h"
#include "base/machine.h"
#include "base/process.h"
#include "protocol/file_names.h"
#include "protocol/symbolic_links.h"
#include "spec/manifest.h"
#include "spec/shell_words.h"

namespace lockstep {
namespace {

constexpr const char* kCollectedDirectory = "workdir";
// The modification time of this empty directory is the time at which the command first started.
constexpr const char* kStartMarker = ".started";

// st_mode is 0 if `path` does not exist. A symbolic link is not followed.
struct stat getFileStatus(const Path& path) {
  struct stat status{};
  lstat(path.c_str(), &status);
  return status;
}

// If spec.workingDir is the default data mount, the image's working directory is kept unless an
// argument of the command, or a word of its shell script, names a file in the mount.
void enterWorkingDirectory(const Assignment& assignment) {
  const Path directory = assignment.spec.workingDir;
  std::vector<std::string> words = assignment.spec.command;
  for (const std::string& argument : assignment.spec.command) {
    for (const ShellWord& word : splitShellCommands(argument) | std::views::join)
      words.push_back(word.text);
  }
  std::error_code error;
  const auto isInDirectory = [&](const Path& word) {
    return word.is_relative() && std::filesystem::is_regular_file(directory / word, error);
  };
  const bool isDataMount = directory / "" == Path(Manifest::kDataMount) / "";
  if (directory.empty() || (isDataMount && std::ranges::none_of(words, isInDirectory))) return;
  std::filesystem::current_path(directory, error);
  // `lockstep submit` sets workingDir to the manifest's directory, which an image need not have.
  if (error && assignment.output.access == DirectoryAccess::Shared) {
    throw InputError("spec.workingDir: cannot change to {}: {}", directory.string(),
                     error.message());
  }
}

// Returns true for the state directory of `lockstep serve`, and for the output directory of any
// job.
bool isLockstepDirectory(const Path& directory) {
  std::error_code error;
  return exists(directory / "jobs.db", error) ||
         (exists(directory / kJobMetadataFile, error) && exists(directory / kStatusFile, error));
}

std::vector<Path> listChildNames(const Path& directory) {
  std::vector<Path> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(directory, error);
       entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  return names;
}

// Pods that share the working directory and the output directory may copy a file concurrently,
// while one of them still writes it. Each pod repeats the copy if the source has changed, so that a
// stale copy never remains.
void copyUntilCurrent(const Path& source, const Path& destination, const Path& temporaryFile) {
  constexpr int kMaxCopyCount = 3;  // Another program may append to the file forever.
  const auto getVersion = [](const Path& file) {
    std::error_code absent;
    return std::pair(file_size(file, absent), last_write_time(file, absent));
  };
  for (int count = 0; count < kMaxCopyCount; ++count) {
    const auto version = getVersion(source);
    if (version == getVersion(destination)) return;
    std::error_code error;
    copy_file(source, temporaryFile, std::filesystem::copy_options::overwrite_existing, error);
    if (!error) last_write_time(temporaryFile, version.second, error);
    if (error) {
      unlink(temporaryFile.c_str());
      if (access(source.c_str(), R_OK) != 0) return;  // It was deleted, or is another user's.
      throw Unavailable("cannot copy the result {} to the output directory: {}", source.string(),
                        error.message());
    }
    makeDirectory(destination.parent_path());
    moveFile(temporaryFile, destination);
  }
}

}  // namespace

WorkingDirectory::WorkingDirectory(const Assignment& assignment)
    : outputDirectory_(assignment.output.path) {
  enterWorkingDirectory(assignment);
  std::error_code error;
  path_ = std::filesystem::current_path(error);
  if (error || path_ == "/") return;
  if (!getEnvOr(kCollectResultsEnvVar, "").empty()) {
    // The working directory outlives this pod and may hold the results of an earlier pod, so the
    // start time is that of the job's first pod.
    makeDirectory(outputDirectory_ / kStartMarker);
    startTime_ = getFileStatus(outputDirectory_ / kStartMarker).st_mtim;
    return;
  }
  // On Kubernetes, a volume that the user mounted keeps its files, so they need no copy. The
  // directory of uploaded inputs and the container's root file system are deleted with the pod.
  const bool isEphemeral = path_ == getEnvOr(kUploadDirectoryEnvVar, "") ||
                           getFileStatus(path_).st_dev == getFileStatus("/").st_dev;
  if (assignment.output.access != DirectoryAccess::Shared && isEphemeral) {
    clock_gettime(CLOCK_REALTIME_COARSE, &startTime_.emplace());
  }
}

void WorkingDirectory::collectEntry(const Path& name, dev_t device) const {
  const Path source = path_ / name;
  const struct stat status = getFileStatus(source);
  // Hidden entries are configuration and caches, such as .git, .venv and .env.
  if (name.filename().native().starts_with('.') || name.filename() == "__pycache__") return;
  if (S_ISDIR(status.st_mode)) {
    if (status.st_dev != device || source == outputDirectory_ || isLockstepDirectory(source))
      return;
    for (const Path& child : listChildNames(source)) collectEntry(name / child, device);
    return;
  }
  if (std::pair(status.st_ctim.tv_sec, status.st_ctim.tv_nsec) <
      std::pair(startTime_->tv_sec, startTime_->tv_nsec)) {
    return;
  }
  const Path destination = outputDirectory_ / kCollectedDirectory / name;
  if (S_ISREG(status.st_mode)) {
    makeDirectory(outputDirectory_ / kStagingDirectory);
    copyUntilCurrent(source, destination,
                     outputDirectory_ / kStagingDirectory /
                         (getStagedPrefix(std::stoi(requireEnv(kPodEnvVar))) + "result"));
  } else if (S_ISLNK(status.st_mode)) {
    // A target within the working directory is redirected to its copy.
    std::error_code error;
    Path target = canonical(source, error);
    const Path targetName = target.lexically_relative(path_);
    if (error) return;
    if (*targetName.begin() != "..")
      target = (path_ / targetName).lexically_relative(source.parent_path());
    makeDirectory(destination.parent_path());
    std::filesystem::remove(destination, error);
    create_symlink(target, destination, error);
  }
}

void WorkingDirectory::collectResults(bool hasSucceeded) const {
  if (!startTime_ || isLockstepDirectory(path_)) return;
  const dev_t device = getFileStatus(path_).st_dev;
  for (const Path& name : listChildNames(path_)) collectEntry(name, device);
  if (!hasSucceeded) return;
  for (const Path& name : listChildNames(outputDirectory_ / kCollectedDirectory)) {
    if (std::ranges::contains(kOutputEntries, name.native())) continue;
    std::error_code nameIsTaken;
    create_symlink(kCollectedDirectory / name, outputDirectory_ / name, nameIsTaken);
  }
}

}  // namespace lockstep
