#include "kube/operator.h"

#include <sstream>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "coordinator/storage_check.h"
#include "kube/cluster_platform.h"
#include "protocol/file_names.h"
#include "results/job_metadata.h"
#include "results/publishing.h"

namespace lockstep::kube {
namespace {

namespace fs = std::filesystem;

// This directory holds a symlink to each job directory that is waiting to be purged.
constexpr const char* kPurgeQueueDirectory = "purging";

std::string removePrefix(const std::string& route, std::string_view prefix) {
  return route.substr(prefix.size());
}

FileListing listUploadFiles(const Path& directory) {
  FileListing files;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(directory, absent)) {
    files[entry.path().filename()] = entry.file_size();
  }
  return files;
}

// Serves the output files of a job with spec.command. Its pods download them at startup, and upload
// or delete them as they change.
http::Response serveResultFile(ArtifactStore& artifacts, const Job& job, const std::string& name,
                               const http::Request& request) {
  if (name.empty()) {
    FileListing files = listFilesRecursively(job.directory());
    std::erase_if(files, [](const auto& file) { return !isCommandOutput(file.first); });
    return {.body = encode(files)};
  }
  if (!isCommandOutput(name)) {
    throw InputError("the result path '{:.253}' is reserved or is outside the output directory",
                     name);
  }
  const Path file = job.directory() / name;
  std::error_code absent;
  if (request.method == "GET") {
    return fs::is_regular_file(file, absent)
               ? makeFileResponse(file)
               : http::makeProblemResponse(404, "the result file does not exist");
  }
  if (request.method == "PUT") {
    const std::string temporaryName = generateRandomToken();
    artifacts.receiveFile(job.namespaceName(), job.directory() / kStagingDirectory, temporaryName,
                          request);
    makeDirectory(file.parent_path());
    moveFile(job.directory() / kStagingDirectory / temporaryName, file);
  } else if (request.method == "DELETE") {
    // Parent directories that become empty are removed too.
    Path removed = file;
    while (removed != job.directory() && fs::remove(removed, absent)) {
      removed = removed.parent_path();
    }
  }
  return {.status = 204};
}

}  // namespace

Operator::Operator(ApiServer& api, ArtifactStore& artifacts, PodDefaults defaults, std::string key)
    : api_(api), artifacts_(artifacts), defaults_(std::move(defaults)), key_(std::move(key)) {}

void Operator::start() {
  // The pod watch starts first, so that each adopted job finds its existing pods.
  podWatch_.emplace(
      api_,
      kPods.getAllNamespacesPath() + "?labelSelector=" + http::percentEncode(kPodSelector) + "&",
      std::bind_front(&PodCache::handleWatchEvent, &pods_));
  jobWatch_.emplace(api_, kTrainingJobs.getAllNamespacesPath() + "?",
                    std::bind_front(&Operator::handleWatchEvent, this));
  jobs_.markReady();
}

void Operator::handleWatchEvent(const Json& resource, bool isDeleted) {
  const std::string uid = getString(resource, "/metadata/uid");
  const JobHandle job = jobs_.find(uid);
  if (isDeleted || !getField(resource, "/metadata/deletionTimestamp").is_null()) {
    // The Job object remains until its pods have written a checkpoint and stopped.
    if (job && job->deletionState() == DeletionState::Active) {
      job->markDeleted(DeletionState::Deleted);
    }
    uploadByJob_.lock()->erase(uid);
    jobs_.setPendingAdoption(uid, false);
    return;
  }
  const int64_t revision = getField(resource, "/metadata/generation");
  if (job) {
    if (revision > job->revision()) job->updateManifest(parseManifest(resource), revision);
    return;
  }
  const bool isNew = getString(resource, "/status/record").empty();
  // This revision was already rejected.
  if (isNew && getField(resource, "/status/observedGeneration") == revision) return;
  jobs_.setPendingAdoption(uid, !isNew);
  try {
    adoptJob(resource);
    jobs_.setPendingAdoption(uid, false);
  } catch (const InputError& error) {
    // Rethrow so that the watch retries. Only a new job with a permanent error is rejected.
    if (!isNew || error.code() == ErrorCode::Unavailable) throw;
    markRejected(api_, resource, error.what());
  }
}

void Operator::adoptJob(const Json& resource) {
  auto store = std::make_unique<JobResource>(api_, resource);
  JobRecord record = store->initialRecord();
  const Manifest& manifest = record.manifest;
  record.secret = http::deriveSecret(key_, record.uid);

  const Path directory =
      artifacts_.getJobDirectory(manifest.namespaceName(), manifest.name(), record.uid);
  const bool isNew = !fs::exists(directory / kJobMetadataFile);
  const Path upload = store->upload().empty() ? Path() : withContext(kUploadAnnotation, [&] {
    return artifacts_.getUploadDirectory(manifest.namespaceName(), store->upload());
  });
  // Mark the upload as in use first, so that it is not garbage-collected if a later step throws and
  // the adoption is retried.
  (*uploadByJob_.lock())[record.uid] = upload;
  if (isNew) verifyNamespace(manifest.namespaceName());
  if (getString(resource, "/status/record").empty()) {
    if (!upload.empty() && !fs::exists(upload)) {
      throw InputError("the namespace {} has no upload {}", manifest.namespaceName(),
                       store->upload());
    }
    checkStorage(artifacts_, manifest, {});
  }
  try {
    makeDirectory(directory);
    initializeWithoutChecksums(directory, manifest);
    if (const std::string& name = manifest.spec().resumeFrom;
        !name.empty() && !store->hasStartedTraining()) {
      withContext("spec.resumeFrom", [&] {
        inheritCheckpoints(directory, artifacts_.findLatestJobDirectory(manifest.namespaceName(),
                                                                        name, directory));
      });
    }
  } catch (const InputError&) {
    if (isNew) removeJobDirectory(directory);
    throw;
  }
  jobs_.add(std::make_shared<Job>(
      record, directory, FileDescriptor(),
      std::make_unique<ClusterPlatform>(api_, pods_, defaults_, std::move(store), record.secret)));
}

void Operator::verifyNamespace(const std::string& name) try {
  const std::scoped_lock lock(namespaceMutex_);
  const Json resource =
      api_.call("GET", kNamespaces.getAllNamespacesPath() + "/" + http::percentEncode(name));
  std::chrono::sys_seconds creationTime;
  std::istringstream(getString(resource, "/metadata/creationTimestamp")) >>
      std::chrono::parse("%FT%TZ", creationTime);
  artifacts_.assignNamespace(name, getString(resource, "/metadata/uid"), creationTime);
} catch (const http::HttpError& httpError) {
  // A namespace that does not exist needs no check: only a user with a cluster-wide role is
  // authorized to access it.
  if (httpError.status != 404) throw;
}

// The size of a model can depend on its data, which the operator does not read. So the storage
// check is repeated with the size of the first checkpoint (step 0), to fail the job before it
// trains if its later checkpoints would not fit.
void Operator::receiveStagedFile(Job& job, const std::string& name, const http::Request& request) {
  if (!findLatestCheckpoint(listOutputFiles(job.directory())).exists()) {
    try {
      checkStorage(artifacts_, job.manifest(), {.checkpointBytes = request.contentLength});
    } catch (const ResourceExhausted& error) {
      job.coordinator().failJob(error);
    }
  }
  artifacts_.receiveFile(job.namespaceName(), job.directory() / kStagingDirectory, name, request);
}

http::Response Operator::sendUploadedFile(const Job& job, const Path& file) {
  http::Response response = makeFileResponse(file);
  response.nextChunk = [this, uid = job.uid(), readChunk = std::move(response.nextChunk)] {
    if (const JobHandle live = jobs_.find(uid)) live->recordUploadProgress();
    return readChunk();
  };
  return response;
}

Path Operator::getJobUploadDirectory(const std::string& uid) {
  const auto uploads = uploadByJob_.lock();
  return uploads->contains(uid) ? uploads->at(uid) : Path();
}

http::Response Operator::serveFile(Job& job, const std::string& route,
                                   const http::Request& request) try {
  if (request.method == "PUT" && route.starts_with(kStagingRoute)) {
    receiveStagedFile(job, removePrefix(route, kStagingRoute), request);
    return {.status = 204};
  }
  if (route.starts_with(kResultRoute) && job.manifest().spec().isCommand()) {
    return serveResultFile(artifacts_, job, removePrefix(route, kResultRoute), request);
  }
  if (request.method == "GET" && route.starts_with(kCheckpointRoute)) {
    const std::optional<StateVersion> version =
        parseCheckpointName(removePrefix(route, kCheckpointRoute));
    const Path file = job.directory() / getCheckpointPath(version.value_or(StateVersion()));
    if (fs::exists(file)) return makeFileResponse(file);
  }
  if (request.method == "GET" && route.starts_with(kUploadRoute)) {
    const Path upload = getJobUploadDirectory(job.uid());
    const FileListing files = listUploadFiles(upload);
    const std::string name = removePrefix(route, kUploadRoute);
    if (name.empty() && !files.empty()) return {.body = encode(files)};
    if (files.contains(name)) return sendUploadedFile(job, upload / name);
  }
  return http::makeProblemResponse(404, "the job has no such file");
} catch (const InputError& error) {
  return http::makeProblemResponse(400, error.what());
} catch (const http::HttpError& httpError) {
  // The job is failed here, because the worker may never read this response.
  if (httpError.status == 507) job.coordinator().failJob(ResourceExhausted("{}", httpError.what()));
  throw;
}

void Operator::purge(const Path& directory) {
  const Path queue = artifacts_.root() / kPurgeQueueDirectory;
  makeDirectory(queue);
  std::error_code error;
  fs::create_symlink(directory.lexically_relative(queue), queue / directory.filename(), error);
  // A full disk has no space for the symlink, so the directory is removed immediately.
  if (error && error != std::errc::file_exists) removeJobDirectory(directory);
}

bool Operator::isPendingPurge(const Path& directory) const {
  return fs::is_symlink(artifacts_.root() / kPurgeQueueDirectory / directory.filename());
}

// Uploads are rejected at the quota, but log writes are not. Jobs therefore fail once their
// namespace exceeds the quota by 10%.
void Operator::failJobsOverQuota() {
  const std::optional<uint64_t> quota = artifacts_.namespaceQuota();
  if (!quota || Clock::now() < nextQuotaCheck_) return;
  nextQuotaCheck_ = Clock::now() + 3s;
  std::map<std::string, uint64_t> stored;
  for (const JobHandle& job : jobs_.list(DeletionState::Active)) {
    if (job->isStopped()) continue;
    if (!stored.contains(job->namespaceName())) {
      stored[job->namespaceName()] = artifacts_.computeStoredBytes(job->namespaceName());
    }
    if (stored[job->namespaceName()] <= *quota + *quota / 10) continue;
    job->coordinator().failJob(
        ResourceExhausted("the namespace {} exceeds its storage quota of {} (--namespace-cap)",
                          job->namespaceName(), formatBytes(static_cast<double>(*quota))));
  }
}

void Operator::collectGarbage() {
  const std::scoped_lock lock(garbageCollectionMutex_);
  failJobsOverQuota();
  for (const JobHandle& job : jobs_.list(DeletionState::Active)) {
    if (!job->isTtlExpired()) continue;
    try {
      api_.call("DELETE", kTrainingJobs.getObjectPath(job->namespaceName(), job->name()),
                {{"preconditions", {{"uid", job->uid()}}}});
    } catch (const http::HttpError& httpError) {
      logLine("lockstep: cannot delete {}, whose ttlSecondsAfterFinished has expired: {}",
              job->name(), httpError.what());
    }
  }
  for (const JobHandle& job : jobs_.list(DeletionState::Deleted)) {
    // The Job is kept until the watch reports its deletion; otherwise a late event would recreate
    // it.
    const bool isWatched = uploadByJob_.lock()->contains(job->uid());
    // The job's last pod may still be copying the final status to the PVC.
    const bool isMirrored =
        job->manifest().spec().output.claim.empty() || job->getTimeInPhase() > 3s;
    if (!isWatched && job->isStopped() && isMirrored) jobs_.erase(job->uid());
  }
  const Path queue = artifacts_.root() / kPurgeQueueDirectory;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(queue, absent)) {
    const Path& link = entry.path();
    if (jobs_.find(link.filename())) continue;
    removeJobDirectory((queue / fs::read_symlink(link)).lexically_normal());
    fs::remove(link);
  }
}

std::set<Path> Operator::listUploadsInUse() {
  const auto uploads = uploadByJob_.lock();
  std::set<Path> directories;
  for (const auto& [uid, directory] : *uploads) directories.insert(directory);
  return directories;
}

}  // namespace lockstep::kube
