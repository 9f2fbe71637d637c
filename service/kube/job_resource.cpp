#include "kube/job_resource.h"

#include <cmath>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "controller/state_json.h"
#include "kube/lease.h"
#include "kube/pod_manifest.h"

namespace lockstep::kube {
namespace {

constexpr int kRecordFormat = 1;
constexpr Duration kProgressInterval = 5s;
constexpr size_t kMaxWorkersInStatus = 64;

// Returns the parsed status.record, or an empty object before the first status write.
Json parseStoredRecord(const Json& resource) {
  const std::string stored = getString(resource, "/status/record");
  if (stored.empty()) return Json::object();
  Json record = parseWithDepthLimit(stored);
  if (record.at("format") != kRecordFormat) {
    throw std::runtime_error(
        fmt::format("status.record has format version {}, but this release supports version {}; "
                    "upgrade Lockstep",
                    record["format"].dump(), kRecordFormat));
  }
  return record;
}

bool isEquivalentStatus(const JobStatus& a, const JobStatus& b) {
  const auto getReasons = [](const JobStatus& status) {
    std::vector<std::string> all;
    for (const Condition& condition : status.conditions) {
      if (condition.type != "Straggler") all.push_back(condition.type + condition.reason);
    }
    return all;
  };
  return a.phase == b.phase && a.observedGeneration == b.observedGeneration &&
         a.generation == b.generation && getReasons(a) == getReasons(b);
}

Json makeStatusPatch(const Json& status, const std::string& version) {
  return {{{"op", "replace"}, {"path", "/metadata/resourceVersion"}, {"value", version}},
          {{"op", "add"}, {"path", "/status"}, {"value", status}}};
}

}  // namespace

Manifest parseManifest(const Json& resource) {
  Json document{{"apiVersion", "lockstep.dev/v1alpha1"},
                {"kind", "TrainingJob"},
                {"spec", getField(resource, "/spec")}};
  for (const char* key : {"name", "namespace", "labels"}) {
    document["metadata"][key] = resource.at("metadata").value(key, Json());
  }
  Manifest manifest = Manifest::parse(toJsonString(document), Manifest::kDataMount);
  if (!getUploadName(resource).empty() && !manifest.spec().data.claim.empty()) {
    throw InputError("spec.data.claim: a job cannot have both a PVC and an upload");
  }
  const Json record = parseStoredRecord(resource);
  if (record.empty()) return manifest;
  return manifest.withResumedSettings(record.at("microBatchSize"), record.value("codec", "none"));
}

std::string getUploadName(const Json& resource) {
  const Json& annotations = getField(resource, "/metadata/annotations");
  if (const Json record = parseStoredRecord(resource); !record.empty()) return record.at("upload");
  return annotations.is_null() ? "" : annotations.value(kUploadAnnotation, "");
}

JobRecord readJobRecord(const Json& resource) {
  const Json record = parseStoredRecord(resource);
  const int64_t revision = getField(resource, "/metadata/generation");
  JobRecord job{.uid = getString(resource, "/metadata/uid"),
                .manifest = parseManifest(resource),
                .revision = revision};
  if (record.empty()) return job;
  record.at("generation").get_to(job.generation);
  job.isSpecNewerThanGeneration = record.at("revision") != revision;
  record.at("memory").get_to(job.state);
  resource.at("status").get_to(job.status);
  return job;
}

void markRejected(ApiServer& api, const Json& resource, const std::string& cause) {
  JobStatus status{.phase = Phase::Failed,
                   .observedGeneration = getField(resource, "/metadata/generation")};
  const std::string now = formatTime(getUnixSeconds());
  status.conditions = {{"Failed", "InputRejected", cause, "True", now},
                       {"Finished", "Failed", "the job has ended", "True", now}};
  api.call("PATCH",
           kTrainingJobs.getObjectPath(getString(resource, "/metadata/namespace"),
                                       getString(resource, "/metadata/name")) +
               "/status",
           makeStatusPatch(status, getString(resource, "/metadata/resourceVersion")));
}

JobResource::JobResource(ApiServer& api, const Json& resource)
    : api_(api),
      initial_(readJobRecord(resource)),
      upload_(getUploadName(resource)),
      path_(
          kTrainingJobs.getObjectPath(initial_.manifest.namespaceName(), initial_.manifest.name())),
      writerId_(generateRandomToken(8)),
      resourceVersion_(getString(resource, "/metadata/resourceVersion")),
      storedRecord_(getString(resource, "/status/record")),
      generation_(initial_.generation),
      revisionOfGeneration_(parseStoredRecord(resource).value("revision", initial_.revision)),
      state_(initial_.state),
      status_(initial_.status) {}

bool JobResource::hasStartedTraining() {
  const std::scoped_lock lock(mutex_);
  return generation_.number > 0;
}

// Fetches the current resourceVersion after a write conflict. A conflict caused by a user's edit is
// harmless, but this throws if another operator has recently changed status.record.
void JobResource::refreshResourceVersion() {
  const Json resource = api_.call("GET", path_);
  isDeleted_ = getString(resource, "/metadata/uid") != initial_.uid;
  const std::string found = getString(resource, "/status/record");
  // If the response to one of this operator's writes was lost, the record contains writerId_.
  if (!isDeleted_ && found != storedRecord_ && !found.contains(writerId_)) {
    // If a new leader wrote the record, this operator loses its lease and exits within 2 *
    // Lease::kDuration. If it still runs after that, it is the leader, and may overwrite the
    // record.
    otherWriterSeenAt_ = otherWriterSeenAt_.value_or(Clock::now());
    if (Clock::now() - *otherWriterSeenAt_ < 2 * Lease::kDuration) {
      throw http::HttpError(503, "status.record was written by another operator");
    }
  }
  otherWriterSeenAt_.reset();
  resourceVersion_ = getString(resource, "/metadata/resourceVersion");
}

void JobResource::writeStatus(const Generation& generation, int64_t revision) {
  const std::string record =
      toJsonString({{"format", kRecordFormat},
                    {"writer", writerId_},
                    {"generation", generation},
                    {"revision", revision},
                    {"memory", state_},
                    {"microBatchSize", initial_.manifest.spec().training.microBatchSize},
                    {"codec", initial_.manifest.spec().sync.codecName()},
                    {"upload", upload_}});
  JobStatus published = status_;
  published.workers.resize(std::min(published.workers.size(), kMaxWorkersInStatus));
  // The values are rounded because kubectl prints every digit.
  if (published.loss) {
    published.loss = std::strtod(fmt::format("{:.5g}", *published.loss).c_str(), nullptr);
  }
  published.samplesPerSecond = std::round(published.samplesPerSecond * 10) / 10;
  Json status = published;
  status["record"] = record;
  status["selector"] = fmt::format("{}={}", kUidLabel, initial_.uid);
  for (bool hasConflict = false; !isDeleted_;) {
    try {
      if (hasConflict) refreshResourceVersion();
      if (isDeleted_) break;
      const Json written =
          api_.call("PATCH", path_ + "/status", makeStatusPatch(status, resourceVersion_));
      resourceVersion_ = getString(written, "/metadata/resourceVersion");
      break;
    } catch (const http::HttpError& httpError) {
      isDeleted_ = httpError.status == 404;
      hasConflict = httpError.status == 409;
      if (!isDeleted_ && !hasConflict) throw StoreUnavailable(httpError.what());
    }
  }
  storedRecord_ = record;
  isDirty_ = false;
  hasUnwrittenProgress_ = false;
  lastWrite_ = Clock::now();
}

void JobResource::storeGeneration(const Generation& generation) {
  const std::scoped_lock lock(mutex_);
  writeStatus(generation, status_.observedGeneration);
  generation_ = generation;
  revisionOfGeneration_ = status_.observedGeneration;
}

void JobResource::setState(const ControllerState& state, const JobStatus& status) {
  setStatus(status);
  const std::scoped_lock lock(mutex_);
  state_ = state;
  isDirty_ = true;
}

void JobResource::setStatus(const JobStatus& status) {
  const std::scoped_lock lock(mutex_);
  const Condition& now = status.conditions.front();
  const bool isNewReason =
      status_.conditions.empty() || status_.conditions.front().reason != now.reason;
  if (isNewReason && now.reason != "TooFewWorkers") {
    addEvent(
        now.type == "Failed" || (now.type == "Waiting" && now.reason != PendingReason::kStarting),
        now.reason, now.message);
  }
  isDirty_ = isDirty_ || !isEquivalentStatus(status, status_);
  hasUnwrittenProgress_ = hasUnwrittenProgress_ || Json(status) != Json(status_);
  status_ = status;
}

bool JobResource::flush() try {
  const std::scoped_lock lock(mutex_);
  if (isDirty_ || (hasUnwrittenProgress_ && Clock::now() - lastWrite_ >= kProgressInterval)) {
    writeStatus(generation_, revisionOfGeneration_);
  }
  return true;
} catch (const StoreUnavailable& error) {
  logLine("lockstep: cannot write the status of {}: {}", initial_.manifest.name(), error.what());
  return false;
}

void JobResource::addEvent(bool isWarning, const std::string& reason, const std::string& message) {
  const Manifest& job = initial_.manifest;
  const std::string now = formatTime(getUnixSeconds());
  const auto events = events_.lock();
  if (!eventRateLimiter_.tryAcquire(Clock::now())) return;
  events->push_back({{"metadata", {{"generateName", "lockstep-"}}},
                     {"involvedObject",
                      {{"apiVersion", job.document().at("apiVersion")},
                       {"kind", job.document().at("kind")},
                       {"namespace", job.namespaceName()},
                       {"name", job.name()},
                       {"uid", initial_.uid}}},
                     {"type", isWarning ? "Warning" : "Normal"},
                     {"reason", reason},
                     {"message", message.substr(0, 1000)},
                     {"source", {{"component", "lockstep"}}},
                     {"firstTimestamp", now},
                     {"lastTimestamp", now},
                     {"count", 1}});
}

void JobResource::sendEvents() try {
  const std::deque<Json> events = std::exchange(*events_.lock(), {});
  for (const Json& event : events) {
    api_.call("POST", kEvents.getCollectionPath(initial_.manifest.namespaceName()), event);
  }
} catch (const http::HttpError&) {
  // Events are best effort, and job.log has the same messages.
}

}  // namespace lockstep::kube
