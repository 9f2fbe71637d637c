#pragma once

#include "controller/platform.h"
#include "kube/api_server.h"

namespace lockstep::kube {

struct ObservedPod {
  std::string name;
  PodState state;
  bool isTerminating = false;
  std::string group;  // It names the Kueue pod group, if there is one.
};

// Converts a Kubernetes Pod object into the state that the controller needs.
ObservedPod parsePod(const Json& pod);

// Caches the worker pods that the watch has reported. Thread-safe.
class PodCache {
 public:
  // The key includes the namespace, because any user can put any UID label on their own pods.
  struct Owner {
    std::string namespaceName;
    std::string uid;

    auto operator<=>(const Owner&) const = default;  // NOLINT(modernize-use-nullptr)
  };

  void handleWatchEvent(const Json& pod, bool isDeleted);
  std::map<int, ObservedPod> listPods(const Owner& owner);
  // Notifies `listener` of each change to the owner's pods. Pass null to unregister it.
  void setListener(const Owner& owner, const Wakeup* listener);

 private:
  struct Entry {
    // Maps a pod name to the pod's number and state.
    std::map<std::string, std::pair<int, ObservedPod>> pods;
    const Wakeup* listener = nullptr;
  };

  Synchronized<std::map<Owner, Entry>> entries_;
};

}  // namespace lockstep::kube
