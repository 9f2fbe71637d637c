#include "api/local_store.h"

#include <fmt/core.h>

namespace lockstep {
namespace {

Json makeJobResource(Job& job) {
  return makeResource(job.manifest(), job.uid(), job.status());
}

[[noreturn]] void throwNameConflict(const Manifest& manifest) {
  throw http::HttpError(409, fmt::format("the job {} already exists", manifest.name()));
}

}  // namespace

Path LocalStore::getInputDirectory(const Caller& caller, const std::string& upload) {
  return upload.empty() ? Path() : artifacts_.getUploadDirectory(caller.namespaceName, upload);
}

void LocalStore::validate(const Caller& /*caller*/, const Manifest& manifest, const JobSize& size) {
  if (table().find(manifest.namespaceName(), manifest.name())) throwNameConflict(manifest);
  service_.checkCapacity(manifest, size);
}

Json LocalStore::create(const Caller& /*caller*/, const Manifest& manifest,
                        const std::string& /*upload*/) {
  const JobHandle job = service_.create(manifest);
  if (!job) throwNameConflict(manifest);
  return makeJobResource(*job);
}

std::vector<Json> LocalStore::list(const Caller& caller, DeletionState deletionState) {
  std::vector<Json> resources;
  for (const JobHandle& job : table().list(deletionState)) {
    if (job->namespaceName() == caller.namespaceName) resources.push_back(makeJobResource(*job));
  }
  return resources;
}

std::optional<JobView> LocalStore::find(const Caller& caller, DeletionState deletionState,
                                        const std::string& key) {
  const JobHandle job = deletionState == DeletionState::Active
                            ? table().find(caller.namespaceName, key)
                            : table().find(key);
  if (!job || job->deletionState() != deletionState) return std::nullopt;
  return JobView{makeJobResource(*job), job->directory()};
}

JobHandle LocalStore::getJob(const JobView& view) {
  if (JobHandle job = table().find(view.directory.filename())) return job;
  throw http::HttpError(404, "the job has just been purged");
}

Json LocalStore::patch(const Caller& /*caller*/, const JobView& job,
                       const std::string& mergePatch) {
  const JobHandle live = getJob(job);
  service_.patch(*live, mergePatch);
  return makeJobResource(*live);
}

void LocalStore::remove(const Caller& /*caller*/, const JobView& job, DeletionState /*from*/,
                        DeletionState to) {
  service_.remove(*getJob(job), to);
}

std::set<Path> LocalStore::listUploadsInUse() {
  std::set<Path> directories;
  for (const JobHandle& job : table().list(DeletionState::Active)) {
    directories.insert((Path(job->manifest().spec().workingDir) / "").parent_path());
    for (const auto& [field, path] : job->manifest().files()) {
      directories.insert(path.lexically_normal().parent_path());
    }
  }
  return directories;
}

}  // namespace lockstep
