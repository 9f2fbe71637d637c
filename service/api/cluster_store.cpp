#include "api/cluster_store.h"

#include "base/error.h"
#include "kube/job_resource.h"
#include "protocol/file_names.h"
#include "protocol/json.h"
#include "results/job_metadata.h"

namespace lockstep {

using kube::getString;
using kube::kTrainingJobs;

bool ClusterStore::authenticate(const std::string& token) {
  api_.callAs(token, "POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", Json::object());
  return true;
}

void ClusterStore::checkPermission(const Caller& caller, const std::string& verb,
                                   const std::string& name) {
  const Json attributes{{"namespace", caller.namespaceName},
                        {"verb", verb},
                        {"group", "lockstep.dev"},
                        {"resource", kTrainingJobs.plural},
                        {"name", name}};
  const Json review =
      api_.callAs(caller.token, "POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
                  {{"spec", {{"resourceAttributes", attributes}}}});
  if (kube::getField(review, "/status/allowed") != true) {
    throw http::HttpError(403, fmt::format("this token may not {} trainingjobs in the namespace {}",
                                           verb, caller.namespaceName));
  }
  // The permission does not extend to the files of an earlier namespace with the same name.
  operator_.verifyNamespace(caller.namespaceName);
}

// The TrainingJob's stored status may be a few seconds old, so the in-memory status replaces it.
Json ClusterStore::addLiveStatus(Json resource) {
  const JobHandle job = table().find(getString(resource, "/metadata/uid"));
  resource["metadata"].erase("managedFields");
  resource["status"] = job ? job->status() : resource.value("status", JobStatus());
  return resource;
}

Path ClusterStore::getInputDirectory(const Caller& /*caller*/, const std::string& /*upload*/) {
  return Manifest::kDataMount;
}

void ClusterStore::validate(const Caller& caller, const Manifest& manifest, const JobSize& size) {
  const std::string namespaceName = manifest.namespaceName();
  checkPermission({caller.token, namespaceName}, "create");
  api_.callAs(caller.token, "POST", kTrainingJobs.getCollectionPath(namespaceName) + "?dryRun=All",
              manifest.document());
  checkStorage(artifacts_, manifest, size);
}

Json ClusterStore::create(const Caller& caller, const Manifest& manifest,
                          const std::string& upload) {
  const std::string namespaceName = manifest.namespaceName();
  checkPermission({caller.token, namespaceName}, "create");
  Json resource = manifest.document();
  if (!upload.empty()) {
    resource["metadata"]["annotations"][kube::kUploadAnnotation] = upload;
    if (!std::filesystem::exists(artifacts_.getUploadDirectory(namespaceName, upload))) {
      throw InputError("the namespace {} has no upload {}", namespaceName, upload);
    }
  }
  checkStorage(artifacts_, kube::parseManifest(resource), {});
  return addLiveStatus(
      api_.callAs(caller.token, "POST", kTrainingJobs.getCollectionPath(namespaceName), resource));
}

std::optional<JobView> ClusterStore::findDeletedJobResults(const Path& directory) try {
  const std::string uid = directory.filename();
  const JobHandle job = table().find(uid);
  if ((job && job->deletionState() == DeletionState::Active) ||
      operator_.isPendingPurge(directory)) {
    return std::nullopt;
  }
  const auto status = decode<JobStatus>(readText(directory / kStatusFile, size_t{1} << 30));
  return JobView{makeResource(readJobManifest(directory), uid, status), directory};
} catch (const InputError& error) {
  if (error.code() == ErrorCode::Unavailable || error.code() == ErrorCode::ResourceExhausted) {
    throw http::HttpError(503, error.what());
  }
  return std::nullopt;  // The directory is being created or removed.
}

std::vector<Json> ClusterStore::list(const Caller& caller, DeletionState deletionState) {
  std::vector<Json> resources;
  if (deletionState == DeletionState::Active) {
    api_.list(caller.token, kTrainingJobs.getCollectionPath(caller.namespaceName) + "?",
              [&](Json& resource) { resources.push_back(addLiveStatus(std::move(resource))); });
    return resources;
  }
  checkPermission(caller, "list");
  for (const Path& directory : artifacts_.listJobDirectories(caller.namespaceName)) {
    if (std::optional<JobView> view = findDeletedJobResults(directory))
      resources.push_back(view->resource);
  }
  return resources;
}

std::optional<JobView> ClusterStore::find(const Caller& caller, DeletionState deletionState,
                                          const std::string& key) {
  if (deletionState != DeletionState::Active) {
    checkPermission(caller, "get");
    for (const Path& directory : artifacts_.listJobDirectories(caller.namespaceName)) {
      if (directory.filename() == key) return findDeletedJobResults(directory);
    }
    return std::nullopt;
  }
  const Json resource =
      api_.callAs(caller.token, "GET", kTrainingJobs.getObjectPath(caller.namespaceName, key));
  const std::string uid = getString(resource, "/metadata/uid");
  // The watch may not have reported a newly created job yet.
  const TimePoint deadline = Clock::now() + 1s;
  while (!resource.contains("status") && !table().find(uid) && Clock::now() < deadline) {
    std::this_thread::sleep_for(10ms);
  }
  return JobView{addLiveStatus(resource),
                 artifacts_.getJobDirectory(caller.namespaceName, key, uid)};
}

Json ClusterStore::patch(const Caller& caller, const JobView& job, const std::string& mergePatch) {
  // Validating the patch here gives better error messages, and checks rules that the CRD cannot
  // express.
  kube::parseManifest(job.resource).applyPatch(mergePatch);
  return addLiveStatus(api_.callAs(
      caller.token, "PATCH",
      kTrainingJobs.getObjectPath(caller.namespaceName, getString(job.resource, "/metadata/name")),
      Manifest::completePatch(mergePatch)));
}

void ClusterStore::remove(const Caller& caller, const JobView& job, DeletionState from,
                          DeletionState to) {
  if (from == DeletionState::Active) {
    api_.callAs(caller.token, "DELETE",
                kTrainingJobs.getObjectPath(caller.namespaceName,
                                            getString(job.resource, "/metadata/name")),
                {{"preconditions", {{"uid", getString(job.resource, "/metadata/uid")}}}});
    // The job is marked deleted without waiting for the watch, so that the caller's next request
    // finds its results.
    const JobHandle live = table().find(job.directory.filename());
    if (live && live->deletionState() == DeletionState::Active) {
      live->markDeleted(DeletionState::Deleted);
    }
  } else {
    checkPermission(caller, "delete");
  }
  if (to == DeletionState::Purged) operator_.purge(job.directory);
}

}  // namespace lockstep
