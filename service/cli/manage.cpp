// The commands that inspect and change the jobs of a `lockstep serve` process, and download their
// files.

#include <cstdio>
#include <ranges>

#include "base/error.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/display.h"
#include "cli/download_plan.h"
#include "cli/service_client.h"
#include "protocol/json.h"
#include "protocol/symbolic_links.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

int printResult(const ClientArguments& client, const Json& job, std::string_view pastTenseVerb) {
  if (client.json) {
    fmt::print("{}\n", toJsonString(job, 2));
  } else {
    logLine("{} {}.", pastTenseVerb, client.name);
  }
  return 0;
}

int patchSpec(const ClientArguments& client, const Json& spec, std::string_view pastTenseVerb) {
  const Json job = ServiceClient(client.namespaceName)
                       .call("PATCH", getJobPath(client.name), toJsonString({{"spec", spec}}));
  return printResult(client, job, pastTenseVerb);
}

// Downloads to a temporary file and renames it, so that `target` appears atomically.
void downloadFile(ServiceClient& service, const std::string& path, const Path& target) {
  makeDirectory(target.parent_path());
  const Path temporaryFile = target.parent_path() / ("." + target.filename().string() + ".part");
  OutputFile file(temporaryFile);
  try {
    service.stream(path, {}, [&](std::string_view chunk) { file.write(chunk); });
  } catch (const std::exception&) {
    fs::remove(temporaryFile);
    throw;
  }
  file.sync();
  moveFile(temporaryFile, target);
}

}  // namespace

int listJobs(const ClientArguments& client) {
  ServiceClient service(client.namespaceName);
  Json jobs = Json::array();
  for (Json page{{"continue", ""}}; page.contains("continue");) {
    page = service.call("GET", "/v1/jobs", "", {{"continue", page["continue"]}});
    jobs.insert(jobs.end(), page["items"].begin(), page["items"].end());
  }
  if (client.json) {
    fmt::print("{}\n", toJsonString({{"items", jobs}}, 2));
    return 0;
  }
  size_t width = 4;
  for (const Json& job : jobs) {
    width = std::max(width, job["metadata"]["name"].get<std::string>().size());
  }
  constexpr std::string_view kRow = "{:<{}}  {:<9}  {:>4}  {:>17}  {:>8}  {:>9}\n";
  fmt::print(kRow, "NAME", width, "PHASE", "PODS", "STEP", "LOSS", "SAMPLES/S");
  for (const Json& job : jobs) {
    const JobStatus status = job["status"];
    fmt::print(kRow, job["metadata"]["name"].get<std::string>(), width,
               job["status"]["phase"].get<std::string>(), status.replicas,
               fmt::format("{}/{}", status.step, status.totalSteps),
               status.loss ? fmt::format("{:.4f}", *status.loss) : "-",
               fmt::format("{:.0f}", status.samplesPerSecond));
  }
  return 0;
}

int showStatus(const ClientArguments& client) {
  const Json job = ServiceClient(client.namespaceName).call("GET", getJobPath(client.name));
  if (client.json) return printResult(client, job, "");
  const JobStatus status = job["status"];
  fmt::print("{} is {}: {}\n", client.name, job["status"]["phase"].get<std::string>(),
             describeProgress(status));
  for (const Condition& condition : status.conditions) {
    fmt::print("{} since {}: {}\n", condition.type, condition.lastTransitionTime,
               condition.message);
  }
  for (const std::string& line : describeResults(status)) fmt::print("{}\n", line);
  return 0;
}

int showLogs(const ClientArguments& client, bool follow) {
  ServiceClient(client.namespaceName)
      .stream(getJobPath(client.name) + "/logs", {{"follow", follow ? "true" : "false"}},
              [](std::string_view chunk) {
                fmt::print("{}", chunk);
                std::fflush(stdout);
              });
  return 0;
}

int scaleJob(const ClientArguments& client, int replicas) {
  return patchSpec(client, {{"replicas", replicas}}, "Scaled");
}

int suspendJob(const ClientArguments& client, bool suspend) {
  return patchSpec(client, {{"suspend", suspend}}, suspend ? "Suspending" : "Resuming");
}

int deleteJob(const ClientArguments& client, bool purge) {
  const Json job =
      ServiceClient(client.namespaceName)
          .call("DELETE", getJobPath(client.name), "", {{"purge", purge ? "true" : "false"}});
  printResult(client, job, "Deleted");
  if (!purge) {
    logLine("Its results stay at /v1/results/{}?namespace={}", job["metadata"].value("uid", ""),
            job["metadata"].value("namespace", ""));
  }
  return 0;
}

int downloadFiles(const ClientArguments& client, const DownloadArguments& arguments) {
  ServiceClient service(client.namespaceName);
  const std::string files = getJobPath(client.name) + "/files";
  const Path directory = arguments.output.empty() ? client.name : arguments.output;
  const auto [names, linkTargets] = planDownload(service.call("GET", files), arguments.files);
  for (const std::string& name : names) {
    if (Path(name).is_absolute() || std::ranges::contains(Path(name), "..")) {
      throw InputError("'{}' is not a relative path inside the output directory", name);
    }
    if (!arguments.force && fs::exists(directory / name)) {
      throw InputError("{} exists; choose another --output, or pass --force",
                       (directory / name).string());
    }
  }
  Json written = Json::array();
  for (const std::string& name : names) {
    withContext(name, [&] {
      if (linkTargets.contains(name))
        return createOutputLink(directory, name, linkTargets.at(name));
      downloadFile(service, files + "/" + http::percentEncode(name), directory / name);
    });
    logLine("Downloaded {}.", (directory / name).string());
    written.push_back((directory / name).string());
  }
  if (client.json) fmt::print("{}\n", toJsonString(written, 2));
  return 0;
}

}  // namespace lockstep
