#pragma once

#include "kube/job_resource.h"
#include "kube/pod_cache.h"
#include "kube/pod_manifest.h"

namespace lockstep::kube {

// Runs the pods of one job on Kubernetes, and adopts existing pods. It retries requests that the
// API server rejects, so the controller sees a pod that cannot be created as pending.
class ClusterPlatform final : public Platform {
 public:
  ClusterPlatform(ApiServer& api, PodCache& cache, const PodDefaults& defaults,
                  std::unique_ptr<JobResource> resource, std::string secret);
  ~ClusterPlatform() override { cache_.setListener(key_, nullptr); }

  OutputLocation getWorkerOutputLocation() const override {
    return getPodOutputLocation(owner_.manifest);
  }
  PodStates observePods() override;
  void apply(const PodActions& actions, const Manifest& manifest) override;
  void waitForChange(const Wakeup& wakeup, TimePoint deadline) override;
  void storeGeneration(const Generation& generation) override;
  void storeState(const ControllerState& state, const JobStatus& status) override;
  void publishStatus(const JobStatus& status) override;
  void emitEvent(bool isFailure, const std::string& message) override;

 private:
  struct Pod {
    std::optional<TimePoint> createdAt;
    bool wasObserved = false;
    bool isDesired = true;
    std::string group;
    PodState state;
  };

  void updatePodState(int number, Pod& pod, const std::map<int, ObservedPod>& observed);
  void abandonPod(Pod& pod) const;
  void createSecretAndPolicy();
  void createMissingPods();
  void createPod(int number, Pod& pod);
  void checkOutputPvc();
  std::string choosePodGroup(int number) const;
  void deleteUndesiredPods();
  void scheduleRetry();

  ApiServer& api_;
  PodCache& cache_;
  const PodDefaults& defaults_;
  std::unique_ptr<JobResource> resource_;
  PodOwner owner_;
  PodCache::Owner key_;
  Wakeup podChanged_;
  std::map<int, Pod> pods_;
  // The numbers of the pods whose deletion was requested, until the watch confirms it.
  std::set<int> deleted_;
  std::optional<PendingReason> creationError_;
  TimePoint nextRequestAt_;
  TimePoint nextWriteAt_;
  bool hasPendingWork_ = false;
};

}  // namespace lockstep::kube
