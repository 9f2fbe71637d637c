#include "kube/pod_manifest.h"

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "coordinator/job_table.h"

namespace lockstep::kube {
namespace {

constexpr const char* kQueueLabel = "kueue.x-k8s.io/queue-name";
constexpr const char* kOutputMount = "/output";
constexpr const char* kSecretMount = "/var/run/lockstep";
constexpr int kMetricsPort = 9464;
constexpr int kNonRootUserId = 65532;

// Truncates `name` so that it is valid as a label value or as a host name prefix.
std::string truncateName(std::string name, size_t length) {
  name.resize(std::min(name.size(), length));
  return name.substr(0, name.find_last_not_of("-.") + 1);
}

// The name includes a hash of the content, so the Secret never has to be read or updated.
std::string getSecretName(const PodOwner& owner, const PodDefaults& defaults) {
  const std::string content = owner.secret + defaults.caCertificate;
  return owner.getNamePrefix() + "-" +
         Checksum().add(std::as_bytes(std::span(content))).toHex().substr(0, 6);
}

Json makeMetadata(const PodOwner& owner, const std::string& name) {
  const Manifest& job = owner.manifest;
  return {{"name", name},
          {"namespace", job.namespaceName()},
          {"labels",
           {{"app.kubernetes.io/managed-by", "lockstep"},
            {"lockstep.dev/job", truncateName(job.name(), 63)},
            {kUidLabel, owner.uid}}},
          {"ownerReferences",
           {{{"apiVersion", job.document().at("apiVersion")},
             {"kind", job.document().at("kind")},
             {"name", job.name()},
             {"uid", owner.uid},
             {"controller", true}}}}};
}

// Merges `overlay` into `base`. Objects are merged recursively, arrays are concatenated, and any
// other non-null value replaces the base value.
void deepMerge(Json& base, const Json& overlay) {
  if (base.is_array() && overlay.is_array()) {
    base.insert(base.end(), overlay.begin(), overlay.end());
  } else if (base.is_object() && overlay.is_object()) {
    for (const auto& item : overlay.items()) deepMerge(base[item.key()], item.value());
  } else if (!overlay.is_null()) {
    base = overlay;
  }
}

Json makeVolumeMount(const char* volume, const char* path) {
  return {{"name", volume}, {"mountPath", path}};
}

// Returns the settings that all containers share: the `restricted` Pod Security profile and the
// data mount.
Json makeBaseContainer() {
  return {{"securityContext",
           {{"allowPrivilegeEscalation", false}, {"capabilities", {{"drop", {"ALL"}}}}}},
          {"terminationMessagePolicy", "FallbackToLogsOnError"},
          {"volumeMounts", Json::array({makeVolumeMount("lockstep-data", Manifest::kDataMount)})}};
}

Json makeEnvironment(const PodOwner& owner, const PodDefaults& defaults, int number) {
  const Manifest& job = owner.manifest;
  std::map<std::string, std::string> values{
      {kCoordinatorEnvVar,
       fmt::format("{}{}{}", defaults.serviceUrl, kCoordinatorPathPrefix, owner.uid)},
      {kJobEnvVar, job.name()},
      {kPodEnvVar, std::to_string(number)},
      {kWorkersPerPodEnvVar, std::to_string(job.spec().getPodLaunchConfig().workers)},
      {kLauncherEnvVar, job.spec().getPodLaunchConfig().launcher},
      {kMetricsPortEnvVar, std::to_string(kMetricsPort)}};
  if (!defaults.caCertificate.empty()) values[kCaFileEnvVar] = Path(kSecretMount) / "ca.crt";
  if (owner.hasUpload) values[kUploadDirectoryEnvVar] = Manifest::kDataMount;
  if (const OutputLocation directory = getPodOutputLocation(job);
      directory.access == DirectoryAccess::Pvc) {
    values[kPvcDirectoryEnvVar] = directory.path;
  }
  Json environment{
      {{"name", kSecretEnvVar},
       {"valueFrom",
        {{"secretKeyRef", {{"name", getSecretName(owner, defaults)}, {"key", "secret"}}}}}},
      {{"name", kAddressEnvVar}, {"valueFrom", {{"fieldRef", {{"fieldPath", "status.podIP"}}}}}}};
  for (const auto& [name, value] : values) {
    environment.push_back({{"name", name}, {"value", value}});
  }
  // Only the valueFrom entries of spec.env go into the Pod. lockstep-pod sets the others at run
  // time, because their values may refer to the image's variables and to the job's, such as PATH
  // and RANK.
  for (const Json& entry : getField(job.document(), "/spec/env")) {
    if (entry.contains("valueFrom")) environment.push_back(entry);
  }
  return environment;
}

Json makeWorkerContainer(const PodOwner& owner, const PodDefaults& defaults, int number) {
  const Json& spec = owner.manifest.document().at("spec");
  const JobSpec& job = owner.manifest.spec();
  Json container = makeBaseContainer();
  if (job.usesGpus())
    container["resources"]["limits"]["nvidia.com/gpu"] = job.getPodLaunchConfig().workers;
  deepMerge(container,
            {{"name", "worker"},
             {"image", spec.value("image", job.usesGpus() ? defaults.cudaImage : defaults.image)},
             {"command", {kPodProgram}},
             {"env", makeEnvironment(owner, defaults, number)},
             {"ports", {{{"name", "metrics"}, {"containerPort", kMetricsPort}}}},
             {"resources", spec.value("resources", Json::object())},
             {"volumeMounts",
              {makeVolumeMount("lockstep-output", kOutputMount),
               makeVolumeMount("lockstep-secret", kSecretMount)}}});
  if (!spec.contains("image")) container["imagePullPolicy"] = defaults.imagePullPolicy;
  return container;
}

Json makeVolume(const char* name, const std::string& pvcName, bool isReadOnly) {
  if (pvcName.empty()) return {{"name", name}, {"emptyDir", Json::object()}};
  return {{"name", name},
          {"persistentVolumeClaim", {{"claimName", pvcName}, {"readOnly", isReadOnly}}}};
}

// Adds an init container that copies lockstep-pod, its libraries and its dynamic loader into the
// pod. The image that runs spec.command therefore needs neither Lockstep nor a particular libc.
void injectRuntimeInitContainer(Json& spec, const PodDefaults& defaults) {
  const std::string directory = Path(kDynamicLoaderPath).parent_path();
  Json initContainer = makeBaseContainer();
  deepMerge(
      initContainer,
      {{"name", "lockstep"},
       {"image", defaults.image},
       {"imagePullPolicy", defaults.imagePullPolicy},
       {"command",
        {"cp", "--recursive", "--dereference", "/usr/local/lib/lockstep/pod/.", directory}},
       {"resources", getField(spec["containers"][0], "/resources")},
       {"volumeMounts", Json::array({makeVolumeMount("lockstep-runtime", directory.c_str())})}});
  spec["initContainers"].push_back(initContainer);
  spec["volumes"].push_back(makeVolume("lockstep-runtime", "", /*isReadOnly=*/false));
  Json& worker = spec["containers"][0];
  worker["command"] = {kDynamicLoaderPath, "--library-path", directory,
                       directory + "/" + kPodProgram};
  worker["volumeMounts"].push_back(makeVolumeMount("lockstep-runtime", directory.c_str()));
}

// A container's default /dev/shm is 64 MB, which is too small for NCCL and PyTorch's DataLoader.
void addSharedMemory(Json& spec, bool isForCommand) {
  Json& worker = spec["containers"][0];
  bool hasGpus = false;
  for (const auto& limit : getField(worker, "/resources/limits").items()) {
    hasGpus = hasGpus || limit.key().ends_with("/gpu");
  }
  const auto isSharedMemory = [](const Json& volumeMount) {
    return getString(volumeMount, "/mountPath") == "/dev/shm";
  };
  if (!(hasGpus || isForCommand) || std::ranges::any_of(worker["volumeMounts"], isSharedMemory)) {
    return;
  }
  worker["volumeMounts"].push_back(makeVolumeMount("lockstep-shm", "/dev/shm"));
  spec["volumes"].push_back({{"name", "lockstep-shm"}, {"emptyDir", {{"medium", "Memory"}}}});
}

// The first container in the template that has no image is merged into the worker container.
void mergePodTemplate(Json& spec, Json podTemplate) {
  bool hasFoundWorker = false;
  for (const char* list : {"initContainers", "containers"}) {
    for (const Json& requested : podTemplate.value(list, Json::array())) {
      const bool isWorker = list == std::string_view("containers") &&
                            !requested.contains("image") && !std::exchange(hasFoundWorker, true);
      if (!isWorker) spec[list].push_back(makeBaseContainer());
      deepMerge(isWorker ? spec[list].front() : spec[list].back(), requested);
    }
    podTemplate.erase(list);
  }
  deepMerge(spec, podTemplate);
}

Json makePodSpec(const PodOwner& owner, const PodDefaults& defaults, int number) {
  const JobSpec& job = owner.manifest.spec();
  // The pod of a job with spec.command uploads its output directory after the command's grace
  // period, so it needs extra time.
  const int uploadSeconds = job.isCommand() ? 15 : 0;
  Json spec{{"automountServiceAccountToken", false},
            {"enableServiceLinks", false},
            {"terminationGracePeriodSeconds", job.terminationGracePeriodSeconds + uploadSeconds},
            {"securityContext",
             {{"runAsNonRoot", true},
              {"runAsUser", kNonRootUserId},
              {"runAsGroup", kNonRootUserId},
              {"fsGroup", kNonRootUserId},
              {"fsGroupChangePolicy", "OnRootMismatch"},
              {"seccompProfile", {{"type", "RuntimeDefault"}}}}},
            {"containers", Json::array({makeWorkerContainer(owner, defaults, number)})},
            {"volumes",
             {makeVolume("lockstep-data", job.data.claim, /*isReadOnly=*/true),
              makeVolume("lockstep-output", job.output.claim, /*isReadOnly=*/false),
              {{"name", "lockstep-secret"},
               {"secret", {{"secretName", getSecretName(owner, defaults)}}}}}}};
  const Json& podTemplate = getField(owner.manifest.document(), "/spec/template/spec");
  if (job.isCommand()) injectRuntimeInitContainer(spec, defaults);
  if (!podTemplate.is_null()) mergePodTemplate(spec, podTemplate);
  addSharedMemory(spec, job.isCommand());
  spec["restartPolicy"] = "Never";
  return spec;
}

Json getKueueQueue(const Manifest& manifest) {
  for (const char* labels : {"/spec/template/metadata/labels", "/metadata/labels"}) {
    const Json& requested = getField(manifest.document(), labels);
    if (requested.contains(kQueueLabel)) return requested[kQueueLabel];
  }
  return nullptr;
}

}  // namespace

std::string PodOwner::getNamePrefix() const {
  std::string name = manifest.name();
  std::ranges::replace(name, '.', '-');
  return truncateName(name, 44) + "-" + uid.substr(0, 6);
}

std::string PodOwner::getPodName(int number) const {
  return fmt::format("{}-{}", getNamePrefix(), number);
}

OutputLocation getPodOutputLocation(const Manifest& manifest) {
  const auto& [pvcName, path] = manifest.spec().output;
  if (pvcName.empty()) return {DirectoryAccess::Remote, kOutputMount};
  return {DirectoryAccess::Pvc, Path(kOutputMount) / (path.empty() ? manifest.name() : path)};
}

bool isQueuedByKueue(const Manifest& manifest) {
  return !getKueueQueue(manifest).is_null();
}

Json makeSecretManifest(const PodOwner& owner, const PodDefaults& defaults) {
  return {{"metadata", makeMetadata(owner, getSecretName(owner, defaults))},
          {"immutable", true},
          {"stringData", {{"secret", owner.secret}, {"ca.crt", defaults.caCertificate}}}};
}

Json makeNetworkPolicyManifest(const PodOwner& owner) {
  const Json jobPods{{"matchLabels", {{kUidLabel, owner.uid}}}};
  return {
      {"metadata", makeMetadata(owner, owner.getNamePrefix())},
      {"spec",
       {{"podSelector", jobPods},
        {"ingress",
         {{{"from", {{{"podSelector", jobPods}}}}}, {{"ports", {{{"port", kMetricsPort}}}}}}}}}};
}

Json makePodManifest(const PodOwner& owner, const PodDefaults& defaults, int number,
                     const std::string& group) try {
  const Json podTemplate = owner.manifest.document().at("spec").value("template", Json::object());
  for (const auto& part : podTemplate.items()) {
    if (part.key() == "metadata" || part.key() == "spec") continue;
    throw InputError("spec.template.{}: unknown field; a pod template has metadata and spec",
                     part.key());
  }
  Json metadata{
      {"annotations",
       {{"prometheus.io/scrape", "true"}, {"prometheus.io/port", std::to_string(kMetricsPort)}}}};
  deepMerge(metadata, {{"labels", getField(podTemplate, "/metadata/labels")},
                       {"annotations", getField(podTemplate, "/metadata/annotations")}});
  deepMerge(metadata, makeMetadata(owner, owner.getPodName(number)));
  metadata["labels"][kPodNumberLabel] = std::to_string(number);
  if (isQueuedByKueue(owner.manifest)) {
    metadata["labels"][kQueueLabel] = getKueueQueue(owner.manifest);
  }
  if (!group.empty()) {
    metadata["labels"][kPodGroupLabel] = group;
    // Without this annotation, a group with a failed pod would hold its Kueue quota forever.
    metadata["annotations"]["kueue.x-k8s.io/retriable-in-group"] = "false";
    metadata["annotations"]["kueue.x-k8s.io/pod-group-total-count"] =
        std::to_string(owner.manifest.spec().minReplicas);
  }
  return {{"metadata", metadata}, {"spec", makePodSpec(owner, defaults, number)}};
} catch (const Json::exception& error) {
  throw InputError("spec.template: is not a valid pod template: {}", error.what());
}

}  // namespace lockstep::kube
