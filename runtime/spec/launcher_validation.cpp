#include "spec/launcher_validation.h"

#include <charconv>

#include "base/error.h"

namespace lockstep {
namespace {

std::optional<int> parseCount(std::string_view text) {
  int count = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), count);
  return error == std::errc() && end == text.end() ? std::optional(count) : std::nullopt;
}

bool matchesPodCount(const LauncherCall& call, std::string_view value,
                     const JobTopology& topology) {
  const size_t colon = value.find(':');
  const std::optional<int> max = parseCount(value.substr(colon + 1));
  const LauncherOption* backend = call.findOption("rdzv-backend");
  // torchrun's static rendezvous waits for the maximum of MIN:MAX.
  const bool isStatic =
      backend == nullptr ? !call.hasOption("standalone") : backend->value == "static";
  const std::optional<int> min = isStatic ? max : parseCount(value.substr(0, colon));
  return min && max && *min <= topology.minPodCount && topology.maxPodCount <= *max;
}

bool matchesWorkersPerPod(const LauncherOption& option, const JobTopology& topology) {
  if (option.name == "include") {  // The value is HOST or HOST:SLOT,SLOT,...
    return !option.value.contains(':') ||
           std::ranges::count(option.value, ',') + 1 == topology.workersPerPod;
  }
  // A pod with `device: cuda` has one GPU for each worker.
  if (option.value == "gpu" || option.value == "auto") return topology.usesGpus;
  return parseCount(option.value) == topology.workersPerPod;
}

bool matchesTopology(const LauncherCall& call, const LauncherOption& option,
                     const JobTopology& topology) {
  const std::string& value = option.value;
  const auto isAnyOf = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::contains(names, option.name);
  };
  const bool hasOnePod = topology.maxPodCount == 1;
  if (isAnyOf({"standalone", "include", "exclude"}) && !hasOnePod) return false;
  // Without --no_ssh, deepspeed starts the workers of every host in the file through ssh.
  if (isAnyOf({"hostfile", "force-multi"})) return call.hasOption("no-ssh");
  if (!option.isLiteral) return true;
  if (isAnyOf({"nnodes", "num-machines", "num-nodes"}))
    return matchesPodCount(call, value, topology);
  if (isAnyOf({"nproc-per-node", "num-gpus", "num-accelerators", "include"})) {
    return matchesWorkersPerPod(option, topology);
  }
  if (isAnyOf({"num-processes"})) {
    return topology.minPodCount == topology.maxPodCount &&
           parseCount(value) == topology.maxPodCount * topology.workersPerPod;
  }
  if (isAnyOf({"node-rank", "machine-rank"})) {
    return (hasOnePod || topology.podRank) && parseCount(value) == topology.podRank.value_or(0);
  }
  if (isAnyOf({"master-addr", "main-process-ip", "main-process-port", "rdzv-endpoint"})) {
    const bool isEphemeralPort = value == "0" || value.ends_with(":0");
    const bool isLoopback = value.starts_with("localhost") || value.starts_with("127.");
    return hasOnePod || !(isEphemeralPort || (isLoopback && topology.spansHosts));
  }
  return true;
}

}  // namespace

void checkLauncherCall(const LauncherCall& call, const JobTopology& topology) {
  for (const LauncherOption& option : call.options) {
    if (matchesTopology(call, option, topology)) continue;
    throw InputError(
        "spec.command: {} {:.200} contradicts the job, which is one process group with replicas: "
        "{}{} and workersPerPod: {}; remove the option, because Lockstep configures the launcher, "
        "or change those fields",
        getLauncherName(call.kind), option.text, topology.maxPodCount,
        topology.minPodCount < topology.maxPodCount
            ? fmt::format(", minReplicas: {}", topology.minPodCount)
            : "",
        topology.workersPerPod);
  }
}

void checkLaunchers(const JobSpec& spec) {
  if (spec.launch == "perWorker") return;
  Environment environment;
  for (const auto& [name, value] : spec.env) {
    if (value) environment[name] = *value;
  }
  for (const LauncherCall& call : findLauncherCalls(spec.command, environment)) {
    checkLauncherCall(call, {spec.minReplicas, spec.replicas, spec.workersPerPod, spec.usesGpus()});
  }
}

}  // namespace lockstep
