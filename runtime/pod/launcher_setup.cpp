#include "pod/launcher_setup.h"

#include <sys/mman.h>
#include <unistd.h>

#include <ranges>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "spec/yaml.h"

namespace lockstep {
namespace {

// Inserts `words`, which must contain no single quote, after the word at `location`.
void insertWords(std::vector<std::string>& arguments, const WordLocation& location,
                 const std::vector<std::string>& words) {
  if (words.empty()) return;
  if (location.isInShellScript) {
    arguments[location.argumentIndex].insert(location.end,
                                             fmt::format(" '{}'", fmt::join(words, "' '")));
  } else {
    arguments.insert_range(arguments.begin() + static_cast<ptrdiff_t>(location.argumentIndex) + 1,
                           words);
  }
}

void eraseWord(std::vector<std::string>& arguments, const WordLocation& location) {
  if (location.isInShellScript) {
    arguments[location.argumentIndex].erase(location.begin, location.end - location.begin);
  } else {
    arguments.erase(arguments.begin() + static_cast<ptrdiff_t>(location.argumentIndex));
  }
}

std::string getValueOr(const Environment& environment, const char* name,
                       const std::string& defaultValue) {
  return environment.contains(name) ? environment.at(name) : defaultValue;
}

// Returns the distributed_type of the configuration file that accelerate will read: "NO" if there
// is none, and an empty string if only the command's shell can locate it.
std::string readDistributedType(const LauncherCall& call, const Environment& environment) {
  const Path cache =
      getValueOr(environment, "XDG_CACHE_HOME", getValueOr(environment, "HOME", "") + "/.cache");
  const Path home = getValueOr(environment, "HF_HOME", cache / "huggingface");
  const LauncherOption* option = call.findOption("config-file");
  const Path file =
      option != nullptr ? Path(option->value) : home / "accelerate/default_config.yaml";
  if (std::error_code error; !is_regular_file(file, error)) return option != nullptr ? "" : "NO";
  const Json config =
      withContext(file.string(), [&] { return parseYaml(readText(file, 1 << 20)); });
  // YAML reads an unquoted NO as a boolean.
  const Json type = config.is_object() ? config.value("distributed_type", Json()) : Json();
  return type.is_string() ? type.get<std::string>() : "NO";
}

bool hasAcceleratorDevice(const Environment& environment) {
  if (getValueOr(environment, "CUDA_VISIBLE_DEVICES", "all").empty()) return false;
  return std::ranges::any_of(
      std::array{"/dev/nvidiactl", "/dev/dxg", "/dev/kfd", "/dev/accel", "/dev/neuron0"},
      [](const char* device) { return access(device, F_OK) == 0; });
}

}  // namespace

LauncherSetup::LauncherSetup(const JobSpec& spec, PodCommand start)
    : start_(std::move(start)),
      topology_{
          .minPodCount = start_.pods,
          .maxPodCount = start_.pods,
          .workersPerPod = spec.workersPerPod,
          .usesGpus = spec.usesGpus(),
          .podRank = start_.rank,
          .spansHosts = !start_.masterAddress.starts_with("127.") && start_.masterAddress != "::1"},
      isEnabled_(spec.launch != "perWorker"),
      isPerPod_(spec.launch == "perPod") {}

// torchrun needs no options: it reads the node count, the node rank and the processes per node from
// the PET_* environment variables, which buildCommandVariables sets.
LauncherSetup::Options LauncherSetup::configureTorchrun(const LauncherCall& call,
                                                        Environment& environment) const {
  // Only the static rendezvous uses PET_MASTER_ADDR and PET_MASTER_PORT.
  const LauncherOption* backend = call.findOption("rdzv-backend");
  if (backend != nullptr && backend->value == "c10d") {
    const std::string& address = start_.masterAddress;
    environment.try_emplace(
        "PET_RDZV_ENDPOINT",
        fmt::format("{}:{}", address.contains(':') ? "[" + address + "]" : address,
                    start_.masterPort));
  }
  return {};
}

LauncherSetup::Options LauncherSetup::configureAccelerate(const LauncherCall& call,
                                                          Command& command) const {
  Options options{fmt::format("--num_processes={}", getWorldSize()),
                  fmt::format("--num_machines={}", start_.pods),
                  fmt::format("--machine_rank={}", start_.rank),
                  fmt::format("--main_process_ip={}", start_.masterAddress),
                  fmt::format("--main_process_port={}", start_.masterPort)};
  if (getWorldSize() == 1) return options;
  if (start_.pods > 1) options.emplace_back("--deepspeed_multinode_launcher=standard");

  // Without a distributed mode, accelerate starts one process whatever --num_processes is.
  // --multi_gpu only selects torchrun, so it also works on the CPU, but it cannot be combined with
  // --cpu, which is therefore removed.
  const LauncherOption* cpu = call.findOption("cpu");
  const std::string type =
      cpu != nullptr ? "MULTI_CPU" : readDistributedType(call, command.environment);
  const bool hasModeOption = std::ranges::any_of(
      std::array{"multi-gpu", "tpu", "use-deepspeed", "use-fsdp", "use-megatron-lm"},
      [&](const char* name) { return call.hasOption(name); });
  if (!hasModeOption && (type == "NO" || type == "MULTI_CPU")) options.emplace_back("--multi_gpu");
  if (cpu != nullptr) eraseWord(command.arguments, cpu->location);
  // Without ACCELERATE_USE_CPU, processes on the CPU would form no process group.
  if (type == "MULTI_CPU" || !(topology_.usesGpus || hasAcceleratorDevice(command.environment))) {
    command.environment.try_emplace("ACCELERATE_USE_CPU", "true");
  }
  return options;
}

LauncherSetup::Options LauncherSetup::configureDeepSpeed(const LauncherCall& call,
                                                         const Environment& environment) {
  Options options{fmt::format("--master_addr={}", start_.masterAddress),
                  fmt::format("--master_port={}", start_.masterPort)};
  if (start_.pods > 1) {
    // With --no_ssh, each pod starts its own workers, and the host names are never resolved.
    if (!hostfile_) {
      hostfile_ =
          FileDescriptor(checkSyscall(memfd_create("hostfile", MFD_CLOEXEC), "memfd_create"));
    }
    const std::string path = fmt::format("/proc/{}/fd/{}", getpid(), hostfile_.get());
    OutputFile file(path);
    for (int rank = 0; rank < start_.pods; ++rank) {
      file.write(fmt::format("pod-{} slots={}\n", rank, topology_.workersPerPod));
    }
    options.append_range(
        Options{"--no_ssh", "--hostfile=" + path, fmt::format("--node_rank={}", start_.rank)});
    return options;
  }
  // --num_gpus would make deepspeed ignore CUDA_VISIBLE_DEVICES, and cannot be combined with
  // --include or --exclude.
  const std::string devices = getValueOr(environment, "CUDA_VISIBLE_DEVICES", "");
  const bool hasOneDeviceEach =
      !devices.empty() && std::ranges::count(devices, ',') + 1 == topology_.workersPerPod;
  if (!hasOneDeviceEach && !call.hasOption("include") && !call.hasOption("exclude")) {
    options.push_back(fmt::format("--num_gpus={}", topology_.workersPerPod));
  }
  return options;
}

void LauncherSetup::configure(Command& command) {
  if (!isEnabled_) return;
  // Editing a later call first keeps the locations of the earlier ones valid.
  for (const LauncherCall& call :
       findLauncherCalls(command.arguments, command.environment) | std::views::reverse) {
    checkLauncherCall(call, topology_);
    isPerPod_ = true;
    Options options;
    if (call.kind == LauncherKind::Torchrun) options = configureTorchrun(call, command.environment);
    if (call.kind == LauncherKind::Accelerate) options = configureAccelerate(call, command);
    if (call.kind == LauncherKind::DeepSpeed)
      options = configureDeepSpeed(call, command.environment);
    insertWords(command.arguments, call.location, options);
  }
}

void LauncherSetup::checkRunningProcess(const std::vector<std::string>& arguments) const {
  if (!isEnabled_) return;
  for (const LauncherCall& call : findLauncherCalls(arguments)) {
    if (call.location.isInShellScript) continue;  // The launcher is checked when it runs.
    const std::string_view name = getLauncherName(call.kind);
    if (!isPerPod_ && topology_.workersPerPod > 1) {
      throw InputError(
          "spec.command: it runs {} indirectly, so each of a pod's {} processes would start its "
          "own workers; set spec.launch to perPod, or to perWorker if that is intended",
          name, topology_.workersPerPod);
    }
    checkLauncherCall(call, topology_);
    const bool isUnconfigured =
        call.kind == LauncherKind::Accelerate
            ? getWorldSize() > 1 && !call.hasOption("num-processes")
            : call.kind == LauncherKind::DeepSpeed && start_.pods > 1 && !call.hasOption("no-ssh");
    if (isUnconfigured) {
      throw InputError(
          "spec.command: it runs {0} indirectly, where Lockstep cannot configure it for the job's "
          "{1} workers; put {0} in spec.command itself, or set spec.launch to perWorker if each "
          "process should run on its own",
          name, getWorldSize());
    }
  }
}

}  // namespace lockstep
