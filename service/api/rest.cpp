#include "api/rest.h"

#include <algorithm>
#include <charconv>
#include <regex>

#include "api/job_files.h"
#include "api/openapi.h"
#include "base/error.h"
#include "protocol/json.h"
#include "spec/launcher_validation.h"

namespace lockstep {
namespace {

// Holds one request and the capture groups of its route's path pattern.
struct RequestContext {
  JobStore& store;
  ArtifactStore& artifacts;
  const http::Request& request;
  std::smatch pathMatch;

  Caller getCaller() const {
    const std::string namespaceName =
        request.getQueryParameter("namespace", Manifest::kDefaultNamespace);
    withContext("namespace", [&] { checkName(namespaceName); });
    return {request.bearerToken, namespaceName};
  }

  bool getBoolParameter(const std::string& name) const {
    const std::string value = request.getQueryParameter(name, "false");
    if (value != "true" && value != "false") {
      throw InputError("{}: must be true or false, got '{:.64}'", name, value);
    }
    return value == "true";
  }

  uint64_t getIntegerParameter(const std::string& name, uint64_t defaultValue, uint64_t min,
                               uint64_t max) const {
    const std::string text = request.getQueryParameter(name, std::to_string(defaultValue));
    uint64_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || end != text.data() + text.size() || value < min || value > max) {
      throw InputError("{}: must be an integer from {} to {}, got '{:.64}'", name, min, max, text);
    }
    return value;
  }

  Manifest parseManifest(const std::string& upload) const {
    const Caller caller = getCaller();
    const Manifest manifest =
        Manifest::parse(request.body, store.getInputDirectory(caller, upload));
    checkLaunchers(manifest.spec());
    return request.query.contains("namespace") ? manifest.withNamespace(caller.namespaceName)
                                               : manifest;
  }

  DeletionState getDeletionState() const {
    return pathMatch[1] == "jobs" ? DeletionState::Active : DeletionState::Deleted;
  }

  // The /v1/jobs routes identify a job by name, and the /v1/results routes by UID.
  JobView findJob() const {
    if (std::optional<JobView> found = store.find(getCaller(), getDeletionState(), pathMatch[2])) {
      return *found;
    }
    if (getDeletionState() != DeletionState::Active) {
      throw http::HttpError(404, "no deleted job has results under this UID");
    }
    throw http::HttpError(404, fmt::format("there is no job named {} in the namespace {}",
                                           pathMatch.str(2), getCaller().namespaceName));
  }

  // Returns null if the service no longer controls the job.
  JobHandle findLiveJob(const JobView& view) const {
    return store.table().find(view.directory.filename());
  }
};

http::Response listJobs(const RequestContext& context) {
  constexpr size_t kMaxPageSize = 500;
  const size_t limit = context.getIntegerParameter("limit", kMaxPageSize, 1, kMaxPageSize);
  std::map<std::string, Json> jobsByNameAndUid;
  for (Json& job : context.store.list(context.getCaller(), context.getDeletionState())) {
    const std::string key =
        job["metadata"].value("name", "") + "," + job["metadata"].value("uid", "");
    jobsByNameAndUid[key] = std::move(job);
  }
  Json page{{"items", Json::array()}};
  for (auto next = jobsByNameAndUid.upper_bound(context.request.getQueryParameter("continue"));
       next != jobsByNameAndUid.end(); ++next) {
    if (page["items"].size() == limit) {
      page["continue"] = std::prev(next)->first;
      break;
    }
    page["items"].push_back(std::move(next->second));
  }
  return {.body = toJsonString(page)};
}

http::Response createJob(const RequestContext& context) {
  const std::string upload = context.request.getQueryParameter("upload");
  return {.status = 201,
          .body = toJsonString(
              context.store.create(context.getCaller(), context.parseManifest(upload), upload))};
}

http::Response validateSubmission(const RequestContext& context) {
  constexpr uint64_t kMaxSize = 1'000'000'000'000'000;
  const JobSize size{
      .parameterCount = context.getIntegerParameter("parameterCount", 0, 0, kMaxSize),
      .uploadBytes = context.getIntegerParameter("uploadBytes", 0, 0, kMaxSize)};
  // The upload does not exist yet, and no file is opened, so a placeholder upload name is enough to
  // resolve the manifest's relative paths.
  context.store.validate(context.getCaller(), context.parseManifest("upload"), size);
  return {.status = 204};
}

http::Response getJob(const RequestContext& context) {
  return {.body = toJsonString(context.findJob().resource)};
}

http::Response patchJob(const RequestContext& context) {
  return {.body = toJsonString(
              context.store.patch(context.getCaller(), context.findJob(), context.request.body))};
}

http::Response deleteJob(const RequestContext& context) {
  const bool purge =
      context.getBoolParameter("purge") || context.getDeletionState() != DeletionState::Active;
  JobView job = context.findJob();
  const JobHandle liveJob = context.findLiveJob(job);
  context.store.remove(context.getCaller(), job, context.getDeletionState(),
                       purge ? DeletionState::Purged : DeletionState::Deleted);
  // Pods usually stop quickly, so the request waits in order to return the final status.
  const TimePoint deadline = Clock::now() + 10s;
  while (liveJob && !liveJob->isStopped() && Clock::now() < deadline)
    std::this_thread::sleep_for(10ms);
  const bool isDone = !liveJob || liveJob->isStopped();
  if (liveJob) job.resource["status"] = liveJob->status();
  context.store.collectGarbage();
  return {.status = isDone ? 200 : 202, .body = toJsonString(job.resource)};
}

http::Response getLog(const RequestContext& context) {
  const bool follow = context.getBoolParameter("follow");
  const JobView job = context.findJob();
  return sendLog(job.directory, follow ? context.findLiveJob(job) : nullptr);
}

http::Response putUpload(const RequestContext& context) {
  const Caller caller = context.getCaller();
  context.store.checkUploadPermission(caller);
  context.artifacts.receiveFile(
      caller.namespaceName,
      context.artifacts.getUploadDirectory(caller.namespaceName, context.pathMatch[1]),
      context.pathMatch[2], context.request);
  return {.status = 204};
}

http::Response handleHealthCheck(const RequestContext& /*context*/) {
  return {.body = "ok\n", .contentType = "text/plain"};
}

struct Route {
  const char* method;
  std::regex path;
  http::Response (*handler)(const RequestContext&);
  bool isPublic = false;
};

const std::vector<Route>& getRoutes() {
  using R = std::regex;
  static const std::vector<Route> kRoutes{
      {"GET", R("/healthz|/readyz"), handleHealthCheck, true},
      {"GET", R(R"(/openapi\.json)"),
       [](const RequestContext&) { return http::Response{.body = renderOpenApiDocument()}; }, true},
      {"GET", R("/v1/(jobs|results)"), listJobs},
      {"POST", R("/v1/jobs"), createJob},
      {"POST", R("/v1/validate"), validateSubmission},
      {"GET", R("/v1/(jobs|results)/([^/]+)"), getJob},
      {"PATCH", R("/v1/(jobs)/([^/]+)"), patchJob},
      {"DELETE", R("/v1/(jobs|results)/([^/]+)"), deleteJob},
      {"GET", R("/v1/(jobs|results)/([^/]+)/logs"), getLog},
      {"GET", R("/v1/(jobs|results)/([^/]+)/files"),
       [](const RequestContext& context) { return listFiles(context.findJob().directory); }},
      {"GET", R("/v1/(jobs|results)/([^/]+)/files/(.+)"),
       [](const RequestContext& context) {
         return sendFile(context.findJob().directory, context.pathMatch[3]);
       }},
      {"PUT", R("/v1/uploads/([^/]+)/([^/]+)"), putUpload}};
  return kRoutes;
}

http::Response dispatch(RequestContext& context) {
  const std::string method = context.request.method == "HEAD" ? "GET" : context.request.method;
  std::string allowedMethods;
  for (const Route& route : getRoutes()) {
    if (!std::regex_match(context.request.path, context.pathMatch, route.path)) continue;
    if (method == route.method) return route.handler(context);
    allowedMethods += (allowedMethods.empty() ? "" : ", ") + std::string(route.method);
  }
  if (allowedMethods.empty()) return http::makeProblemResponse(404, "there is no such route");
  http::Response response =
      http::makeProblemResponse(405, "the allowed methods for this route are " + allowedMethods);
  response.headers["Allow"] = allowedMethods;
  return response;
}

}  // namespace

void RestApi::checkRateLimit(const std::string& address) {
  constexpr size_t kMaxTrackedAddresses = 100'000;
  const auto rateLimiters = rateLimiters_.lock();
  if (rateLimiters->size() > kMaxTrackedAddresses) rateLimiters->clear();
  const auto entry = rateLimiters->try_emplace(address, kMaxRequestsPerSecond, kMaxRequestBurst);
  if (entry.first->second.tryAcquire(Clock::now())) return;
  throw http::HttpError(
      429, fmt::format("rate limit exceeded: a client address may send {} requests per second",
                       kMaxRequestsPerSecond));
}

void RestApi::admitRequest(const http::Request& request) {
  if (request.path == "/healthz" && request.isReadOnly()) return;
  if (!store_.table().isReady()) {
    throw http::HttpError(503, "the service is starting, or is a standby replica");
  }
  if (request.path != "/readyz" || !request.isReadOnly()) checkRateLimit(request.peerAddress);
  const bool isPublic = std::ranges::any_of(getRoutes(), [&](const Route& route) {
    return route.isPublic && request.isReadOnly() && std::regex_match(request.path, route.path);
  });
  if (!isPublic && !store_.authenticate(request.bearerToken)) {
    throw http::HttpError(401, "the bearer token is not valid");
  }
}

http::Response RestApi::handleRequest(const http::Request& request) try {
  RequestContext context{store_, artifacts_, request};
  return dispatch(context);
} catch (const InputError& error) {
  return http::makeProblemResponse(422, error.what());
}

http::Handlers RestApi::handlers() {
  return {.admitRequest =
              [this](const http::Request& request) {
                admitRequest(request);
                return true;
              },
          .handle = std::bind_front(&RestApi::handleRequest, this),
          .onResponse =
              [this](const std::string& path, int status) {
                if (path.starts_with("/v1/")) ++(*responseCounts_.lock())[status];
              }};
}

}  // namespace lockstep
