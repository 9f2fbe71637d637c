#include <algorithm>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "cli/commands.h"
#include "cli/display.h"
#include "cli/service_client.h"
#include "protocol/json.h"
#include "spec/manifest.h"
#include "train/training_plan.h"

namespace lockstep {
namespace {

struct UploadPlan {
  Json document;                      // The manifest, which refers to the uploaded copies.
  std::map<std::string, Path> files;  // Maps a name in the upload to a local file.
  size_t parameterCount = 0;
};

// Validates the input files, and plans to upload each one once, named after the first manifest
// field that refers to it.
UploadPlan planDataUpload(const Manifest& manifest) {
  UploadPlan plan{.document = manifest.document(),
                  .parameterCount = TrainingPlan(manifest.spec()).network.countParameters()};
  Json& document = plan.document;
  document["spec"]["data"].erase("claim");
  std::map<Path, std::string> uploadedFields;
  for (const auto& [field, file] : manifest.files()) {
    if (uploadedFields.try_emplace(file, field).second) plan.files[field] = file;
    std::string pointer = "/" + field;
    std::ranges::replace(pointer, '.', '/');
    document[Json::json_pointer(pointer)] = uploadedFields.at(file);
  }
  return plan;
}

// Selects the files in the working directory that the command references, and the Python modules
// there. An upload has no subdirectories.
UploadPlan planScriptUpload(const Manifest& manifest) {
  UploadPlan plan{.document = manifest.document()};
  const JobSpec& spec = manifest.spec();
  for (const Path argument : spec.command) {
    std::error_code notAFile;
    if (argument.is_relative() && argument.lexically_normal().has_parent_path() &&
        is_regular_file(spec.workingDir / argument, notAFile)) {
      throw InputError("--upload: subdirectories are not uploaded, but the command references {}",
                       argument.string());
    }
  }
  for (const auto& entry : std::filesystem::directory_iterator(spec.workingDir)) {
    const Path name = entry.path().filename();
    const bool isNamed = std::ranges::any_of(
        spec.command, [&](const Path& argument) { return argument.lexically_normal() == name; });
    const bool isModule = name.extension() == ".py" && std::isalnum(name.native().front()) != 0;
    if (entry.is_regular_file() && (isNamed || isModule)) plan.files[name] = entry;
  }
  plan.document["spec"].erase("data");
  plan.document["spec"].erase("workingDir");
  return plan;
}

// Returns the name of the new upload. The service validates the job before a long transfer starts.
std::string uploadFiles(ServiceClient& service, const UploadPlan& plan) {
  uint64_t totalBytes = 0;
  for (const auto& [name, file] : plan.files) totalBytes += std::filesystem::file_size(file);
  service.call("POST", "/v1/validate", toJsonString(plan.document),
               {{"uploadBytes", std::to_string(totalBytes)},
                {"parameterCount", std::to_string(plan.parameterCount)}});
  const std::string upload = generateRandomToken();
  for (const auto& [name, file] : plan.files) {
    service.upload(fmt::format("/v1/uploads/{}/{}", upload, http::percentEncode(name)), file);
    logLine("Uploaded {} ({}).", file.string(),
            formatBytes(static_cast<double>(std::filesystem::file_size(file))));
  }
  return upload;
}

// Polls the job until it stops, and keeps polling while the service restarts.
Json waitUntilStopped(Json job) {
  ServiceClient service(job["metadata"]["namespace"]);
  const std::string path = getJobPath(job["metadata"]["name"]);
  const Json uid = job["metadata"]["uid"];
  ProgressDisplay display;
  for (bool wasReachable = true; !job["status"].get<JobStatus>().isStopped();) {
    display.show(job["status"]);
    std::this_thread::sleep_for(200ms);
    try {
      job = service.call("GET", path);
      wasReachable = true;
    } catch (const ServiceUnreachable& error) {
      if (std::exchange(wasReachable, false)) logLine("lockstep: {}; still waiting", error.what());
    }
    if (job["metadata"]["uid"] != uid) {
      throw std::runtime_error("the job was deleted, and another job now has its name");
    }
  }
  return job;
}

}  // namespace

int submitJob(const ClientArguments& client, const SubmitArguments& arguments) {
  const TimePoint startTime = Clock::now();
  const Manifest manifest = Manifest::load(arguments.manifest.file, arguments.manifest.settings);
  ServiceClient service(client.namespaceName.empty() ? manifest.namespaceName()
                                                     : client.namespaceName);
  Json document = manifest.document();
  if (!manifest.spec().data.claim.empty() && !arguments.upload) {
    const auto& [file, settings] = arguments.manifest;
    document = Manifest::load(file, settings, Manifest::kDataMount).document();
  }
  ServiceClient::Query query;
  if (arguments.upload) {
    const UploadPlan plan =
        manifest.spec().isCommand() ? planScriptUpload(manifest) : planDataUpload(manifest);
    query["upload"] = uploadFiles(service, plan);
    document = plan.document;
  }
  Json job = service.call("POST", "/v1/jobs", toJsonString(document), query);
  logLine("Created {}.", manifest.name());
  if (arguments.wait) job = waitUntilStopped(job);
  if (client.json) fmt::print("{}\n", toJsonString(job, 2));
  if (!arguments.wait) return 0;

  const JobStatus status = job["status"];
  if (status.phase != Phase::Succeeded) {
    logLine("lockstep: {}: {}", manifest.name(), describeStopReason(status));
    return kExitJobFailed;
  }
  showSummary(status, toSeconds(Clock::now() - startTime));
  return 0;
}

}  // namespace lockstep
