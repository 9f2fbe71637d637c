#pragma once

#include "kube/api_server.h"
#include "protocol/messages.h"
#include "spec/manifest.h"

// These pure functions build the Kubernetes objects of a job: its Pods, Secret and NetworkPolicy.

namespace lockstep::kube {

constexpr const char* kPodProgram = "lockstep-pod";
// In the image of a job with spec.command, lockstep-pod is started through this dynamic loader,
// which an init container provides.
constexpr const char* kDynamicLoaderPath = "/lockstep/ld.so";
constexpr const char* kPodSelector = "app.kubernetes.io/managed-by=lockstep";
constexpr const char* kUidLabel = "lockstep.dev/uid";
constexpr const char* kPodNumberLabel = "lockstep.dev/pod";
constexpr const char* kPodGroupLabel = "kueue.x-k8s.io/pod-group-name";

// Holds the settings that apply to the pods of all jobs.
struct PodDefaults {
  std::string image;
  std::string cudaImage;
  std::string imagePullPolicy;
  std::string serviceUrl;
  // The PEM CA certificate with which pods verify the operator at `serviceUrl`. Empty if they need
  // none.
  std::string caCertificate;
  bool hasNetworkPolicy = false;
};

// The TrainingJob that the objects' ownerReferences point to.
struct PodOwner {
  std::string uid;
  std::string secret;  // The job's bearer token for the coordinator, not a Secret's name.
  Manifest manifest;
  bool hasUpload = false;  // True if the job's input files were uploaded through the REST API.

  // Returns a prefix for object names that is a valid host name when a pod number is appended.
  std::string getNamePrefix() const;
  std::string getPodName(int number) const;
};

OutputLocation getPodOutputLocation(const Manifest& manifest);
bool isQueuedByKueue(const Manifest& manifest);

Json makeSecretManifest(const PodOwner& owner, const PodDefaults& defaults);
// The policy admits only the job's own pods, except on the metrics port, which is open to all.
Json makeNetworkPolicyManifest(const PodOwner& owner);
// `group` is the pod's Kueue pod group, or is empty. Throws an InputError if spec.template cannot
// be merged.
Json makePodManifest(const PodOwner& owner, const PodDefaults& defaults, int number,
                     const std::string& group);

}  // namespace lockstep::kube
