#include "coordinator/job_table.h"

#include <algorithm>

namespace lockstep {
namespace {

struct CoordinatorPath {
  explicit CoordinatorPath(const std::string& path) {
    const size_t end = path.find('/', kCoordinatorPathPrefix.size());
    uid = path.substr(kCoordinatorPathPrefix.size(), end - kCoordinatorPathPrefix.size());
    if (end != std::string::npos) route = path.substr(end + 1);
  }

  std::string uid;
  std::string route;
};

}  // namespace

void JobTable::erase(const std::string& uid) {
  // The job is destroyed, and its thread is joined, after the lock is released.
  [[maybe_unused]] const auto removed = jobs_.lock()->extract(uid);
}

void JobTable::setPendingAdoption(const std::string& uid, bool isPending) {
  const auto pending = pendingAdoption_.lock();
  pending->erase(uid);
  if (isPending) pending->insert(uid);
}

JobHandle JobTable::find(const std::string& uid) {
  const auto jobs = jobs_.lock();
  return jobs->contains(uid) ? jobs->at(uid) : nullptr;
}

JobHandle JobTable::find(const std::string& namespaceName, const std::string& name) {
  const auto jobs = jobs_.lock();
  for (const auto& [uid, job] : *jobs) {
    if (job->name() == name && job->namespaceName() == namespaceName &&
        job->deletionState() == DeletionState::Active) {
      return job;
    }
  }
  return nullptr;
}

std::vector<JobHandle> JobTable::list(DeletionState deletionState) {
  const auto jobs = jobs_.lock();
  std::vector<JobHandle> found;
  for (const auto& [uid, job] : *jobs) {
    if (job->deletionState() == deletionState) found.push_back(job);
  }
  return found;
}

bool JobTable::containsJob(const std::function<bool(Job&)>& predicate) {
  const auto jobs = jobs_.lock();
  return std::ranges::any_of(*jobs, [&](const auto& entry) { return predicate(*entry.second); });
}

http::Handlers JobTable::makeHandlers(const http::Handlers& fallback,
                                      const FileHandler& fileHandler) {
  const auto admitRequest = [this, fallback](const http::Request& request) {
    if (!request.path.starts_with(kCoordinatorPathPrefix)) {
      return fallback.admitRequest && fallback.admitRequest(request);
    }
    const std::string uid = CoordinatorPath(request.path).uid;
    if (!isReady_ || pendingAdoption_.lock()->contains(uid)) {
      throw http::HttpError(503, "the service has not adopted the job yet");
    }
    const JobHandle job = find(uid);
    return job && http::areSecretsEqual(request.bearerToken, job->secret());
  };
  const auto handle = [this, fallback, fileHandler](const http::Request& request) {
    if (!request.path.starts_with(kCoordinatorPathPrefix)) return fallback.handle(request);
    const CoordinatorPath parsedPath(request.path);
    const JobHandle job = find(parsedPath.uid);
    if (!job) throw http::HttpError(404, "the job has just been removed");
    if (request.method != "POST" && fileHandler) {
      return fileHandler(*job, parsedPath.route, request);
    }
    return job->coordinator().handleRequest(parsedPath.route, request.body);
  };
  return {admitRequest, handle, fallback.onResponse};
}

}  // namespace lockstep
