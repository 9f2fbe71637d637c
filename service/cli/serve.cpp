#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <regex>
#include <sstream>

#include "api/cluster_store.h"
#include "api/local_store.h"
#include "api/metrics.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "cli/commands.h"
#include "kube/lease.h"

namespace lockstep {
namespace {

// The secret is persisted, so that clients and pods stay authenticated across a restart.
std::string loadOrCreateSecret(const Path& file) {
  std::string secret;
  if (std::filesystem::exists(file)) std::istringstream(readText(file, 4096)) >> secret;
  if (!secret.empty()) return secret;
  secret = generateRandomToken();
  OutputFile output(file, OutputFile::Mode::TruncatePrivate);
  output.write(secret + "\n");
  output.sync();
  return secret;
}

http::Url parseAddress(const char* option, const std::string& value) {
  if (!value.contains(':')) throw InputError("{}: expected ADDR:PORT, got '{}'", option, value);
  return withContext(option, [&] { return http::Url("http://" + value); });
}

http::Url getListenAddress(const ServeArguments& arguments) {
  http::Url listen = parseAddress("--listen", arguments.listen);
  if (!arguments.plainHttp && arguments.certificate.empty() &&
      !std::regex_match(listen.host, std::regex(R"(localhost|127(\.\d+){3})"))) {
    throw InputError(
        "--listen: on {} the token would be sent unencrypted; pass --tls-cert and --tls-key, or "
        "--plain-http if that network is trusted",
        listen.host);
  }
  return listen;
}

// Each job keeps several files open, and each worker keeps several connections.
void raiseFileDescriptorLimit() {
  rlimit limit{};
  checkSyscall(getrlimit(RLIMIT_NOFILE, &limit), "getrlimit");
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// By default glibc raises the mmap and trim thresholds dynamically, and each malloc arena then
// retains megabytes of freed memory.
void configureMallocTrimming() {
  mallopt(M_MMAP_THRESHOLD, 512 << 10);
  mallopt(M_TRIM_THRESHOLD, 256 << 10);
}

Path makeStateDirectory(const Path& directory) {
  makeDirectory(directory);
  return std::filesystem::canonical(directory);
}

// A `lockstep serve` process locks the state directory while it accepts requests, and jobs/ while
// it runs the jobs. After SIGTERM it releases the first lock while its pods drain, so that a new
// process can take over.
std::optional<FileDescriptor> tryLockJobs(const Path& state) {
  makeDirectory(state / "jobs");
  return tryLockDirectory(state / "jobs");
}

bool isServiceRunning(const Path& state) {
  return !tryLockDirectory(state);
}

FileDescriptor waitForLock(const Path& state, Duration timeout,
                           std::optional<FileDescriptor> (*tryLock)(const Path&)) {
  for (const TimePoint deadline = Clock::now() + timeout; Clock::now() < deadline;) {
    if (std::optional<FileDescriptor> lock = tryLock(state)) return std::move(*lock);
    std::this_thread::sleep_for(10ms);
  }
  throw InputError("another service is using {}", state.string());
}

bool hasRunningPod(Job& job) {
  return job.status().replicas > 0;
}

bool hasDrainingPod(Job& job) {
  return job.hasDrainingPod();
}

// Implements `lockstep serve`, and holds the objects that the local and Kubernetes platforms share.
class Service {
 public:
  explicit Service(const ServeArguments& arguments)
      : arguments_(arguments),
        listen_(getListenAddress(arguments)),
        artifacts_(makeStateDirectory(arguments.state), arguments.namespaceCap) {
    if (!arguments.certificate.empty()) certificate_.emplace(arguments.certificate, arguments.key);
    raiseFileDescriptorLimit();
    configureMallocTrimming();
  }

  int runStandalone();
  int runForDrainingPods();
  int runAsOperator();

 private:
  http::Certificate* certificate() { return certificate_ ? &*certificate_ : nullptr; }
  http::Server serveMetrics(JobStore& store, RestApi& api);
  // Sleeps for `time`, and returns false if a stop signal has arrived.
  bool sleepUnlessSignalled(Duration time);
  // Keeps serving while `mustWait` holds for a job, so that its pods can save their state, or until
  // `hasSuccessor` returns true.
  void waitForPods(JobTable& jobs, bool (*mustWait)(Job&),
                   const std::function<bool()>& hasSuccessor);
  void collectGarbage(JobStore& store);

  const ServeArguments& arguments_;
  const http::Url listen_;
  const SignalQueue signals_{SIGINT, SIGTERM, SIGHUP};
  ArtifactStore artifacts_;
  std::optional<http::Certificate> certificate_;
  TimePoint nextUploadCleanup_;
};

http::Server Service::serveMetrics(JobStore& store, RestApi& api) {
  const http::Url listen = parseAddress("--metrics-listen", arguments_.metricsListen);
  const auto handle = [&](const http::Request& request) {
    if (request.path != "/metrics")
      return http::makeProblemResponse(404, "this port serves only /metrics");
    return renderServiceMetrics(store.table(), artifacts_, api);
  };
  return {listen.host, listen.port, {&http::Request::isReadOnly, handle}};
}

bool Service::sleepUnlessSignalled(Duration time) {
  pollfd signalled = signals_.getPollFd();
  return !pollUntil({&signalled, 1}, Clock::now() + time);
}

void Service::waitForPods(JobTable& jobs, bool (*mustWait)(Job&),
                          const std::function<bool()>& hasSuccessor) {
  // A pod that gets SIGTERM at the same time as this process reports that it is draining within
  // this time.
  constexpr Duration kReportTimeout = 1s;
  // This is 10 s less than both the Helm chart's termination grace period and systemd's default
  // stop timeout.
  constexpr Duration kDrainTimeout = 80s;
  signals_.tryPop();
  const TimePoint deadline = Clock::now() + kDrainTimeout;
  TimePoint lastDrainTime = Clock::now();
  while (Clock::now() < std::min(lastDrainTime + kReportTimeout, deadline) &&
         jobs.containsJob(hasRunningPod) && !hasSuccessor()) {
    // A second Ctrl-C ends the wait. Supervisors repeat other signals, so those are ignored.
    if (!sleepUnlessSignalled(20ms) && signals_.tryPop() == SIGINT) return;
    if (jobs.containsJob(mustWait)) lastDrainTime = Clock::now();
  }
}

void Service::collectGarbage(JobStore& store) try {
  store.collectGarbage();
  if (Clock::now() < nextUploadCleanup_) return;
  nextUploadCleanup_ = Clock::now() + 1h;
  artifacts_.removeUploadsExcept(store.listUploadsInUse());
} catch (const std::exception& error) {
  logLine("lockstep: {}", error.what());
}

int Service::runStandalone() {
  const Path& state = artifacts_.root();
  // Another process's isServiceRunning() briefly holds the state directory's lock, hence the
  // retries.
  std::optional<FileDescriptor> serviceLock = waitForLock(state, 1s, tryLockDirectory);
  const FileDescriptor jobsLock = waitForLock(state, 60s, tryLockJobs);
  artifacts_.removePartialUploads();
  const Path wrapper = arguments_.podWrapper;
  LocalService service(
      {.artifacts = &artifacts_,
       .podWrapper = wrapper.empty() ? wrapper : std::filesystem::absolute(wrapper),
       .maxWorkers = arguments_.maxWorkers.value_or(std::numeric_limits<int>::max())});
  LocalStore store(service, artifacts_, loadOrCreateSecret(state / "token"));
  RestApi api(store, artifacts_);

  // A TLS certificate rarely covers an address that local pods can use, so with TLS the pods get a
  // separate plain-HTTP port on loopback.
  const std::string podAddress = certificate_ ? "127.0.0.1" : listen_.host;
  const http::Server podServer(
      podAddress, service.choosePort(podAddress, certificate_ ? 0 : listen_.port),
      service.jobs().makeHandlers(certificate_ ? http::Handlers() : api.handlers()));
  std::optional<http::Server> tlsServer;
  if (certificate_) tlsServer.emplace(listen_.host, listen_.port, api.handlers(), certificate());
  const http::Server metrics = serveMetrics(store, api);
  const std::string& url = tlsServer ? tlsServer->url() : podServer.url();
  replaceFile(state / "url", url + "\n", Durability::SurvivesCrash);
  replaceFile(state / "metrics-url", metrics.url() + "/metrics\n", Durability::SurvivesCrash);
  service.start(podServer.url());
  logLine("Serving on {}; the token is in {}.", url, (state / "token").string());

  do {
    collectGarbage(store);
  } while (sleepUnlessSignalled(1s));
  service.beginShutdown();
  serviceLock.reset();
  // When the first process of a container exits, the kernel kills all others.
  const bool mustStopPods = getpid() == 1;
  if (mustStopPods) service.terminatePods();
  logLine("Stopping. Pods that get SIGTERM save their state; the next service adopts any others.");
  waitForPods(service.jobs(), mustStopPods ? hasRunningPod : hasDrainingPod,
              [&] { return isServiceRunning(state); });
  return 0;
}

int Service::runForDrainingPods() {
  const Path& state = artifacts_.root();
  const std::optional<FileDescriptor> jobsLock = tryLockJobs(state);
  if (!jobsLock || isServiceRunning(state)) return 0;
  LocalService service({.artifacts = &artifacts_});
  const std::optional<std::string> url = service.findExpectedUrl();
  if (!url) return 0;
  const http::Url listen(*url);
  const http::Server podServer(listen.host, listen.port, service.jobs().makeHandlers());
  service.beginShutdown();
  service.start(*url);
  waitForPods(service.jobs(), hasDrainingPod, [&] { return isServiceRunning(state); });
  return 0;
}

int Service::runAsOperator() {
  kube::ApiServer cluster;
  kube::Lease lease(cluster, "lockstep");
  kube::Operator jobs(
      cluster, artifacts_,
      {.image = arguments_.image,
       .cudaImage =
           arguments_.cudaImage.empty() ? arguments_.image + "-cuda" : arguments_.cudaImage,
       .imagePullPolicy = arguments_.imagePullPolicy,
       .serviceUrl = arguments_.url,
       .caCertificate = arguments_.caFile.empty() ? "" : readText(arguments_.caFile, 1 << 19),
       .hasNetworkPolicy = arguments_.networkPolicies},
      loadOrCreateSecret(artifacts_.root() / "key"));
  ClusterStore store(cluster, jobs, artifacts_);
  RestApi api(store, artifacts_);
  const http::Server server(
      listen_.host, listen_.port,
      jobs.jobs().makeHandlers(api.handlers(), std::bind_front(&kube::Operator::serveFile, &jobs)),
      certificate());
  const http::Server metrics = serveMetrics(store, api);

  logLine("Waiting for the lease.");
  while (!lease.acquireOrRenew()) {
    if (!sleepUnlessSignalled(500ms)) return 0;
  }
  // Renewal has its own thread, so that slow work cannot delay it. If it fails, the process exits
  // before it can write anything else.
  const std::jthread renewal([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(100ms)) {
      if (lease.acquireOrRenew()) continue;
      logLine("lockstep: lost the leader election lease; exiting");
      std::_Exit(kExitJobFailed);
    }
  });
  artifacts_.removePartialUploads();
  jobs.start();
  logLine("Serving on {} as the operator.", server.url());
  do {
    collectGarbage(store);
  } while (sleepUnlessSignalled(1s));
  logLine("Stopping. Running jobs keep training, and the next operator adopts them.");
  waitForPods(jobs.jobs(), hasDrainingPod, [] { return false; });
  return 0;
}

}  // namespace

int serve(const ServeArguments& arguments) {
  Service service(arguments);
  if (arguments.drain) return service.runForDrainingPods();
  return arguments.kubernetes ? service.runAsOperator() : service.runStandalone();
}

}  // namespace lockstep
