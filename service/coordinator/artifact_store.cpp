#include "coordinator/artifact_store.h"

#include <unistd.h>

#include <fstream>
#include <regex>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "protocol/file_names.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kJobs = "jobs";
constexpr const char* kUploads = "uploads";
constexpr const char* kPartialUploads = "drafts";
constexpr const char* kNamespaceUids = "namespaces";
constexpr const char* kDeletedNamespaces = "deleted-namespaces";
constexpr uint64_t kMinBytesPerFile = 4096;

const std::string& validateFileName(const std::string& name) {
  static const std::regex kPattern("[A-Za-z0-9][A-Za-z0-9._-]*");
  if (name.size() > 253 || !std::regex_match(name, kPattern)) {
    throw InputError(
        "invalid name '{:.253}': expected at most 253 letters, digits, '.', '_' and '-', starting "
        "with a letter or digit",
        name);
  }
  return name;
}

std::vector<Path> listEntries(const Path& directory) {
  std::error_code absent;
  return {fs::directory_iterator(directory, absent), {}};
}

// Files may be deleted during the walk, which would make recursive_directory_iterator fail.
uint64_t computeDiskUsage(const Path& path) {
  std::error_code notAFile;
  uint64_t bytes = fs::file_size(path, notAFile);
  if (!notAFile) return std::max(bytes, kMinBytesPerFile);
  bytes = kMinBytesPerFile;
  for (const Path& entry : listEntries(path)) bytes += computeDiskUsage(entry);
  return bytes;
}

// A client reads the response only after sending its entire body, so closing the connection early
// would hide the error message.
void discardBody(const http::Request& request) {
  constexpr uint64_t kMaxDiscardedBytes = uint64_t{1} << 30;
  if (request.contentLength > 0 && request.contentLength <= kMaxDiscardedBytes) {
    request.streamBody([](std::string_view /*chunk*/) {});
  }
}

}  // namespace

// A temporary file that receives an upload. It counts against the namespace's quota, and the
// destructor always unlinks it.
class ArtifactStore::PartialUpload {
 public:
  PartialUpload(ArtifactStore& artifacts, std::string namespaceName)
      : artifacts_(artifacts),
        namespaceName_(std::move(namespaceName)),
        path_(artifacts.root_ / kPartialUploads / generateRandomToken()) {
    if (!artifacts_.namespaceQuota_) return;
    const uint64_t stored = artifacts_.computeStoredBytes(namespaceName_);
    const auto usageByNamespace = artifacts_.quotaUsage_.lock();
    QuotaUsage& usage = (*usageByNamespace)[namespaceName_];
    usage.stored = usage.partialUploadCount++ == 0 ? stored : std::max(usage.stored, stored);
  }
  PartialUpload(const PartialUpload&) = delete;
  PartialUpload& operator=(const PartialUpload&) = delete;

  ~PartialUpload() {
    unlink(path_.c_str());
    if (!artifacts_.namespaceQuota_) return;
    const auto usageByNamespace = artifacts_.quotaUsage_.lock();
    QuotaUsage& usage = usageByNamespace->at(namespaceName_);
    usage.reserved -= reserved_;
    if (isCommitted_) usage.stored += reserved_;
    if (--usage.partialUploadCount == 0) usageByNamespace->erase(namespaceName_);
  }

  const Path& path() const { return path_; }
  void commit() { isCommitted_ = true; }

  void reserveBytes(uint64_t bytes) {
    if (!artifacts_.namespaceQuota_ || bytes <= reserved_) return;
    const auto usageByNamespace = artifacts_.quotaUsage_.lock();
    QuotaUsage& usage = usageByNamespace->at(namespaceName_);
    if (usage.stored + usage.reserved + (bytes - reserved_) > *artifacts_.namespaceQuota_) {
      throw ResourceExhausted(
          "the namespace {} has a storage quota of {}, which leaves no capacity for another {}; "
          "purge old results, or set spec.output.claim",
          namespaceName_, formatBytes(static_cast<double>(*artifacts_.namespaceQuota_)),
          formatBytes(static_cast<double>(bytes)));
    }
    usage.reserved += bytes - std::exchange(reserved_, bytes);
  }

 private:
  ArtifactStore& artifacts_;
  std::string namespaceName_;
  Path path_;
  uint64_t reserved_ = 0;
  bool isCommitted_ = false;
};

ArtifactStore::ArtifactStore(Path root, std::optional<uint64_t> namespaceQuota)
    : root_(std::move(root)), namespaceQuota_(namespaceQuota) {}

void ArtifactStore::removePartialUploads() const {
  std::error_code ignored;
  fs::remove_all(root_ / kPartialUploads, ignored);
}

Path ArtifactStore::getJobDirectory(const std::string& namespaceName, const std::string& name,
                                    const std::string& uid) const {
  return root_ / kJobs / validateFileName(namespaceName) / validateFileName(name) /
         validateFileName(uid);
}

std::vector<Path> ArtifactStore::listJobDirectories(const std::string& namespaceName) const {
  std::vector<Path> directories;
  for (const Path& name : listEntries(root_ / kJobs / validateFileName(namespaceName))) {
    for (Path& directory : listEntries(name)) directories.push_back(std::move(directory));
  }
  return directories;
}

Path ArtifactStore::findLatestJobDirectory(const std::string& namespaceName,
                                           const std::string& name, const Path& excluded) const {
  const Path parent = root_ / kJobs / validateFileName(namespaceName) / validateFileName(name);
  std::pair latest{fs::file_time_type::min(), parent};
  for (const Path& directory : listEntries(parent)) {
    std::error_code absent;
    const auto created = fs::last_write_time(directory / kJobMetadataFile, absent);
    if (!absent && directory != excluded) latest = std::max(latest, {created, directory});
  }
  return latest.second;
}

Path ArtifactStore::getUploadDirectory(const std::string& namespaceName,
                                       const std::string& upload) const {
  return root_ / kUploads / validateFileName(namespaceName) / validateFileName(upload);
}

void ArtifactStore::receiveFile(const std::string& namespaceName, const Path& directory,
                                const std::string& name, const http::Request& request) {
  const Path target = directory / validateFileName(name);
  uint64_t received = 0;
  try {
    makeDirectory(root_ / kPartialUploads);
    PartialUpload partial(*this, namespaceName);
    partial.reserveBytes(std::max(request.contentLength, kMinBytesPerFile));
    OutputFile output(partial.path());
    const bool isComplete = request.streamBody([&](std::string_view chunk) {
      partial.reserveBytes(received += chunk.size());
      output.write(chunk);
    });
    if (!isComplete) throw http::HttpError(400, "the request body is truncated");
    output.sync();
    makeDirectory(directory);
    // Unlike a rename, a hard link never replaces a file that a job may be reading.
    std::error_code error;
    fs::create_hard_link(partial.path(), target, error);
    if (error == std::errc::file_exists) {
      throw http::HttpError(409, "the file " + name + " already exists");
    }
    if (error == std::errc::no_space_on_device) {
      throw ResourceExhausted("cannot store {}: {}", name, error.message());
    }
    if (error) throw Unavailable("cannot store {}: {}", name, error.message());
    partial.commit();
  } catch (const InputError& error) {
    if (received == 0) discardBody(request);
    throw http::HttpError(507, error.what());
  }
}

void ArtifactStore::assignNamespace(const std::string& namespaceName, const std::string& uid,
                                    std::chrono::sys_seconds creationTime) const {
  const Path uidFile = root_ / kNamespaceUids / validateFileName(namespaceName);
  const std::string previousUid = fs::exists(uidFile) ? readText(uidFile, 256) : "";
  if (previousUid == uid) return;
  // An error must not be taken for an empty directory here, so these listings throw.
  const auto listIfPresent = [](const Path& directory) {
    return fs::is_directory(directory) ? std::vector<Path>(fs::directory_iterator(directory), {})
                                       : std::vector<Path>();
  };
  std::vector<Path> directories = listIfPresent(root_ / kUploads / namespaceName);
  for (const Path& jobName : listIfPresent(root_ / kJobs / namespaceName)) {
    directories.append_range(listIfPresent(jobName));
  }
  for (const Path& directory : directories) {
    const auto modificationTime = std::chrono::file_clock::to_sys(fs::last_write_time(directory));
    if (previousUid.empty() && modificationTime >= creationTime) continue;
    Path target = root_ / kDeletedNamespaces / directory.lexically_relative(root_);
    // Two namespaces may have chosen the same name for an upload.
    if (fs::exists(target)) target += "-" + generateRandomToken(8);
    makeDirectory(target.parent_path());
    moveFile(directory, target);
  }
  makeDirectory(uidFile.parent_path());
  replaceFile(uidFile, uid, Durability::SurvivesPowerLoss);
}

std::set<std::string> ArtifactStore::listNamespaces() const {
  std::set<std::string> names;
  for (const char* kind : {kJobs, kUploads}) {
    for (const Path& directory : listEntries(root_ / kind)) names.insert(directory.filename());
  }
  return names;
}

uint64_t ArtifactStore::computeStoredBytes(const std::string& namespaceName) const {
  return computeDiskUsage(root_ / kJobs / validateFileName(namespaceName)) +
         computeDiskUsage(root_ / kUploads / namespaceName);
}

void ArtifactStore::removeUploadsExcept(const std::set<Path>& inUse) const {
  std::error_code error;
  for (const Path& namespaceName : listEntries(root_ / kUploads)) {
    for (const Path& upload : listEntries(namespaceName)) {
      const auto modificationTime = fs::last_write_time(upload, error);
      if (error || inUse.contains(upload)) continue;
      if (fs::file_time_type::clock::now() - modificationTime > 24h) fs::remove_all(upload, error);
    }
  }
}

void removeJobDirectory(const Path& directory) {
  std::error_code error;
  fs::remove_all(directory, error);
  if (error) throw Unavailable("cannot remove {}: {}", directory.string(), error.message());
  rmdir(directory.parent_path().c_str());
}

std::function<std::string()> makeChunkReader(const Path& file) {
  return [stream = std::make_shared<std::ifstream>(file, std::ios::binary)] {
    if (!stream->is_open()) {
      throw std::runtime_error("the file was removed before it could be opened");
    }
    std::string chunk(size_t{256} << 10, '\0');
    stream->clear();
    stream->read(chunk.data(), std::ssize(chunk));
    if (stream->bad()) throw std::runtime_error("the file cannot be read");
    chunk.resize(static_cast<size_t>(stream->gcount()));
    return chunk;
  };
}

http::Response makeFileResponse(const Path& file) {
  return {.contentType = "application/octet-stream", .nextChunk = [read = makeChunkReader(file)] {
            std::string chunk = read();
            return chunk.empty() ? std::nullopt : std::optional(std::move(chunk));
          }};
}

}  // namespace lockstep
