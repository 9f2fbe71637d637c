#include "kube/cluster_platform.h"

#include <algorithm>
#include <csignal>

#include "base/error.h"

namespace lockstep::kube {
namespace {

constexpr Duration kRetryInterval = 2s;
constexpr const char* kInvalidPodReason = "InvalidPod";

void createIfAbsent(ApiServer& api, const std::string& collectionPath, const Json& object) try {
  api.call("POST", collectionPath + "?fieldValidation=Strict", object);
} catch (const http::HttpError& httpError) {
  if (httpError.status != 409) throw;
}

bool hasPodSpecChanged(const Manifest& a, const Manifest& b) {
  return &a.document() != &b.document() &&
         std::ranges::any_of(std::array{"/spec/image", "/spec/resources", "/spec/template"},
                             [&](const char* jsonPointer) {
                               return getField(a.document(), jsonPointer) !=
                                      getField(b.document(), jsonPointer);
                             });
}

bool isAbsent(ApiServer& api, const std::string& path) try {
  api.call("GET", path);
  return false;
} catch (const http::HttpError& httpError) {
  return httpError.status == 404;
}

}  // namespace

ClusterPlatform::ClusterPlatform(ApiServer& api, PodCache& cache, const PodDefaults& defaults,
                                 std::unique_ptr<JobResource> resource, std::string secret)
    : api_(api),
      cache_(cache),
      defaults_(defaults),
      resource_(std::move(resource)),
      owner_{resource_->initialRecord().uid, std::move(secret), resource_->initialRecord().manifest,
             !resource_->upload().empty()},
      key_{owner_.manifest.namespaceName(), owner_.uid} {
  cache_.setListener(key_, &podChanged_);
  // A stopped job tracks no pods, although some of its pods may still be terminating.
  if (resource_->initialRecord().status.isStopped()) return;
  const ControllerState& state = resource_->initialRecord().state;
  for (const auto& [number, observed] : cache_.listPods(key_)) {
    pods_[number] = {.createdAt = Clock::now(),
                     .isDesired = !state.stoppingPods.contains(number),
                     .group = observed.group};
  }
}

void ClusterPlatform::updatePodState(int number, Pod& pod,
                                     const std::map<int, ObservedPod>& observed) {
  if (pod.state.exit) return;
  if (observed.contains(number)) {
    pod.wasObserved = true;
    pod.state = observed.at(number).state;
  } else {
    // The pod may have been created and deleted between two observations.
    if (!pod.wasObserved && pod.createdAt && Clock::now() - *pod.createdAt > 10s) {
      pod.createdAt = Clock::now();
      pod.wasObserved =
          isAbsent(api_, kPods.getObjectPath(key_.namespaceName, owner_.getPodName(number)));
    }
    const bool isDeleted = pod.wasObserved || (!pod.createdAt && !pod.isDesired);
    const bool isRejected = !pod.createdAt && creationError_;
    pod.state = {.pendingReason =
                     isRejected ? *creationError_
                                : PendingReason{PendingReason::kStarting, "the pod is starting"}};
    if (isDeleted) pod.state = {.exit = ExitStatus{.signal = SIGTERM}, .isDisrupted = true};
  }
}

PodStates ClusterPlatform::observePods() {
  podChanged_.clear();
  const std::map<int, ObservedPod> observed = cache_.listPods(key_);
  PodStates states;
  for (auto& [number, pod] : pods_) {
    updatePodState(number, pod, observed);
    states[number] = pod.state;
    // A Kubernetes Service routes to a new operator pod only once the pod's node has seen the new
    // endpoint.
    states[number].hasRoutingDelay = true;
  }
  return states;
}

// Marks the pod as exited immediately, because a lost node would never report the exit.
void ClusterPlatform::abandonPod(Pod& pod) const {
  if (pod.isDesired && !pod.state.isDisrupted) {
    pod.state.cause =
        "has sent no heartbeat for stallTimeoutSeconds; can it reach " + defaults_.serviceUrl + "?";
  }
  pod.state.isDisrupted = pod.state.cause.empty();
  pod.state.exit = ExitStatus{.signal = SIGKILL};
  pod.isDesired = false;
}

void ClusterPlatform::apply(const PodActions& actions, const Manifest& manifest) {
  // Pending pods are recreated after a pod spec change, which may fix what kept them from starting.
  const bool podSpecChanged = hasPodSpecChanged(owner_.manifest, manifest);
  for (auto& [number, pod] : pods_) {
    if (!podSpecChanged || !pod.createdAt || !pod.state.pendingReason) continue;
    pod.isDesired = false;
    abandonPod(pod);
  }
  owner_.manifest = manifest;
  for (const int number : actions.stop) pods_.at(number).isDesired = false;
  for (const int number : actions.kill) abandonPod(pods_.at(number));
  for (const int number : actions.remove) pods_.erase(number);
  for (const int number : actions.start) pods_[number] = {};

  hasPendingWork_ = Clock::now() < nextRequestAt_;
  if (hasPendingWork_) return;
  // Deletion comes first, because a ResourceQuota may admit a new pod only after an old one is
  // gone.
  deleteUndesiredPods();
  createMissingPods();
}

void ClusterPlatform::deleteUndesiredPods() {
  const std::map<int, ObservedPod> observed = cache_.listPods(key_);
  std::erase_if(deleted_, [&](int number) { return !observed.contains(number); });
  for (const auto& [number, pod] : observed) {
    const bool isDesired = pods_.contains(number) && pods_.at(number).isDesired;
    if (isDesired || pod.isTerminating || deleted_.contains(number)) continue;
    try {
      api_.call("DELETE", kPods.getObjectPath(key_.namespaceName, pod.name));
    } catch (const http::HttpError& httpError) {
      if (httpError.status != 404) return scheduleRetry();
    }
    deleted_.insert(number);
  }
}

void ClusterPlatform::scheduleRetry() {
  nextRequestAt_ = Clock::now() + kRetryInterval;
  hasPendingWork_ = true;
}

void ClusterPlatform::createMissingPods() {
  const auto isMissing = [](const auto& entry) {
    return !entry.second.createdAt && entry.second.isDesired;
  };
  if (std::ranges::none_of(pods_, isMissing)) return;
  // The next pod number is persisted first, so that a restarted operator does not reuse a number.
  if (!resource_->flush()) return scheduleRetry();
  try {
    checkOutputPvc();
    createSecretAndPolicy();
    for (auto& entry : pods_) {
      if (isMissing(entry)) createPod(entry.first, entry.second);
    }
    return creationError_.reset();
  } catch (const http::HttpError& httpError) {
    const bool isQuota = std::string_view(httpError.what()).contains("quota");
    creationError_ = {isQuota ? "QuotaExceeded" : "CannotCreatePod", httpError.what()};
    if (httpError.status == 400 || httpError.status == 422) {
      creationError_->reason = kInvalidPodReason;
    }
  } catch (const InputError& error) {
    creationError_ = {kInvalidPodReason, error.what()};
  }
  scheduleRetry();
  // A job that has already trained does not fail on an invalid pod: it waits for a corrected spec.
  if (creationError_->reason == kInvalidPodReason && !resource_->hasStartedTraining()) {
    throw InputError("{}", creationError_->message);
  }
}

void ClusterPlatform::createSecretAndPolicy() try {
  createIfAbsent(api_, kSecrets.getCollectionPath(key_.namespaceName),
                 makeSecretManifest(owner_, defaults_));
  if (defaults_.hasNetworkPolicy) {
    createIfAbsent(api_, kNetworkPolicies.getCollectionPath(key_.namespaceName),
                   makeNetworkPolicyManifest(owner_));
  }
} catch (const http::HttpError& httpError) {
  // An exhausted ResourceQuota rejects the request with 403 even if the object already exists.
  if (httpError.status != 403 || !resource_->hasStartedTraining()) throw;
}

void ClusterPlatform::checkOutputPvc() {
  const JobSpec& spec = owner_.manifest.spec();
  if (spec.output.claim.empty() || spec.pods() == 1) return;
  const Json pvc = api_.call("GET", kPvcs.getObjectPath(key_.namespaceName, spec.output.claim));
  const Json& modes = getField(pvc, "/spec/accessModes");
  if (std::ranges::contains(modes, Json("ReadWriteMany"))) return;
  throw InputError("spec.output.claim: {} pods cannot share {}, which is {} and not ReadWriteMany",
                   spec.replicas, spec.output.claim, getString(modes, "/0"));
}

// Returns the Kueue pod group for a new pod, or "" for none. Kueue admits a group atomically and
// its size is fixed, so the first minReplicas pods form one group and each further pod is queued
// individually. A slot in the group becomes free only if its pod has failed or been deleted.
std::string ClusterPlatform::choosePodGroup(int number) const {
  const JobSpec& spec = owner_.manifest.spec();
  const size_t size = std::min(spec.minReplicas, spec.pods());
  if (!isQueuedByKueue(owner_.manifest) || size == 1) return "";
  std::string group;
  std::set<int> occupiedSlots;
  size_t otherPodCount = 0;
  for (const auto& [other, pod] : pods_) {
    if (!pod.createdAt || !pod.isDesired || pod.state.isDisrupted) continue;
    ++otherPodCount;
    if (pod.group.empty()) continue;
    group = pod.group;
    occupiedSlots.insert(other);
  }
  // While other pods exist, a new group would never reach its size, so one is created only if there
  // are none.
  if (group.empty()) return otherPodCount == 0 ? owner_.getPodName(number) : "";
  for (const auto& [other, pod] : cache_.listPods(key_)) {
    const bool hasRun =
        !pod.state.pendingReason && (!pod.state.exit || pod.state.exit->succeeded());
    if (pod.group == group && hasRun) occupiedSlots.insert(other);
  }
  return occupiedSlots.size() < size ? group : "";
}

void ClusterPlatform::createPod(int number, Pod& pod) {
  const std::string group = choosePodGroup(number);
  createIfAbsent(api_, kPods.getCollectionPath(key_.namespaceName),
                 makePodManifest(owner_, defaults_, number, group));
  pod.createdAt = Clock::now();
  pod.group = group;
}

void ClusterPlatform::waitForChange(const Wakeup& wakeup, TimePoint deadline) {
  std::array watched{wakeup.getPollFd(), podChanged_.getPollFd()};
  pollUntil(watched,
            hasPendingWork_ ? std::min(deadline, Clock::now() + kRetryInterval) : deadline);
}

void ClusterPlatform::storeGeneration(const Generation& generation) {
  resource_->storeGeneration(generation);
}

void ClusterPlatform::storeState(const ControllerState& state, const JobStatus& status) {
  resource_->setState(state, status);
}

void ClusterPlatform::publishStatus(const JobStatus& status) {
  resource_->setStatus(status);
  if (Clock::now() >= nextWriteAt_ && !resource_->flush()) {
    nextWriteAt_ = Clock::now() + kRetryInterval;
  }
  hasPendingWork_ = hasPendingWork_ || Clock::now() < nextWriteAt_;
  resource_->sendEvents();
}

void ClusterPlatform::emitEvent(bool isFailure, const std::string& message) {
  resource_->addEvent(isFailure, isFailure ? "Fault" : "Regrouped", message);
}

}  // namespace lockstep::kube
