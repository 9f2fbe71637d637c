#include "kube/pod_cache.h"

#include <csignal>

#include <fmt/core.h>

#include "kube/pod_manifest.h"

namespace lockstep::kube {
namespace {

const Json& findItem(const Json& list, const char* pointer, const std::string& value) {
  for (const Json& item : list) {
    if (getString(item, pointer) == value) return item;
  }
  return getField(list, "/none");
}

const Json& findCondition(const Json& pod, const char* type) {
  return findItem(getField(pod, "/status/conditions"), "/type", type);
}

ExitStatus parseExitStatus(const Json& terminated) {
  constexpr int kSignalExitBase = 128;
  const int code = terminated.value("exitCode", 0);
  const int signal = code - kSignalExitBase;
  return signal > 0 && signal < NSIG ? ExitStatus{.signal = signal} : ExitStatus{.code = code};
}

// The container is found by its command, because a service mesh may inject a sidecar before it.
const Json& findWorkerContainer(const Json& pod) {
  const Json& containers = getField(pod, "/spec/containers");
  const bool isNative = !findItem(containers, "/command/0", kPodProgram).is_null();
  return findItem(containers, "/command/0", isNative ? kPodProgram : kDynamicLoaderPath);
}

std::string describeTermination(const Json& pod, const Json& terminated) {
  const std::string reason = getString(terminated, "/reason");
  if (reason == "StartError") return "could not be started: " + getString(terminated, "/message");
  if (reason != "OOMKilled") return "";
  const std::string limit = getString(findWorkerContainer(pod), "/resources/limits/memory");
  return fmt::format("ran out of memory (OOMKilled{})",
                     limit.empty() ? "" : ", at its limit of " + limit);
}

// Describes a pod that failed before its worker container ran.
std::string describeStartupFailure(const Json& pod) {
  for (const Json& container : getField(pod, "/status/initContainerStatuses")) {
    const Json& terminated = getField(container, "/state/terminated");
    if (terminated.is_null() || parseExitStatus(terminated).succeeded()) continue;
    return fmt::format("failed in its init container {}, which {} ({}): {}",
                       getString(container, "/name"), parseExitStatus(terminated).describe(),
                       getString(terminated, "/reason"), getString(terminated, "/message"));
  }
  return fmt::format("failed ({}): {}", getString(pod, "/status/reason"),
                     getString(pod, "/status/message"));
}

PendingReason getPendingReason(const Json& pod) {
  const Json& scheduled = findCondition(pod, "PodScheduled");
  if (getString(scheduled, "/status") == "False") {
    return {getString(scheduled, "/reason"), getString(scheduled, "/message")};
  }
  for (const char* list : {"/status/initContainerStatuses", "/status/containerStatuses"}) {
    for (const Json& container : getField(pod, list)) {
      const std::string message = getString(container, "/state/waiting/message");
      if (!message.empty()) return {getString(container, "/state/waiting/reason"), message};
      if (list == std::string_view("/status/initContainerStatuses") &&
          !getField(container, "/state/running").is_null()) {
        return {PendingReason::kStarting,
                "its init container " + getString(container, "/name") + " is running"};
      }
    }
  }
  return {PendingReason::kStarting, "the pod is starting"};
}

}  // namespace

ObservedPod parsePod(const Json& pod) {
  ObservedPod observed{.name = getString(pod, "/metadata/name"),
                       .isTerminating = !getField(pod, "/metadata/deletionTimestamp").is_null(),
                       .group = getField(pod, "/metadata/labels").value(kPodGroupLabel, "")};
  PodState& state = observed.state;
  state.isDisrupted = observed.isTerminating ||
                      getString(findCondition(pod, "DisruptionTarget"), "/status") == "True" ||
                      getString(findCondition(pod, "TerminationTarget"), "/status") == "True";
  const std::string container = getString(findWorkerContainer(pod), "/name");
  const Json& worker =
      getField(findItem(getField(pod, "/status/containerStatuses"), "/name", container), "/state");
  const bool isEvicted = getString(pod, "/status/reason") == "Evicted";
  if (worker.contains("terminated") && !isEvicted) {
    state.exit = parseExitStatus(worker["terminated"]);
    state.cause = describeTermination(pod, worker["terminated"]);
    state.terminationMessage = getString(worker, "/terminated/message");
  } else if (getString(pod, "/status/phase") == "Failed") {
    state.exit = ExitStatus{.code = ExitStatus::kUnknownCode};
    if (!state.isDisrupted) state.cause = describeStartupFailure(pod);
  } else if (!worker.contains("running") && !worker.contains("terminated")) {
    state.pendingReason = getPendingReason(pod);
  }
  return observed;
}

void PodCache::handleWatchEvent(const Json& pod, bool isDeleted) {
  const Json& labels = getField(pod, "/metadata/labels");
  const Owner owner{getString(pod, "/metadata/namespace"), labels.value(kUidLabel, "")};
  const std::string name = getString(pod, "/metadata/name");
  const std::string number = name.substr(name.rfind('-') + 1);
  // A debugging copy of a pod (kubectl debug --copy-to) may have the same labels but another name,
  // and is ignored.
  if (number != labels.value(kPodNumberLabel, "none")) return;
  const std::pair<int, ObservedPod> observed{std::stoi(number),
                                             isDeleted ? ObservedPod() : parsePod(pod)};

  const auto entries = entries_.lock();
  Entry& entry = (*entries)[owner];
  entry.pods[name] = observed;
  if (isDeleted) entry.pods.erase(name);
  if (entry.listener != nullptr) entry.listener->notify();
  if (entry.listener == nullptr && entry.pods.empty()) entries->erase(owner);
}

std::map<int, ObservedPod> PodCache::listPods(const Owner& owner) {
  const auto entries = entries_.lock();
  std::map<int, ObservedPod> pods;
  for (const auto& [name, entry] : (*entries)[owner].pods) pods.insert(entry);
  return pods;
}

void PodCache::setListener(const Owner& owner, const Wakeup* listener) {
  const auto entries = entries_.lock();
  (*entries)[owner].listener = listener;
  if (listener == nullptr && entries->at(owner).pods.empty()) entries->erase(owner);
}

}  // namespace lockstep::kube
