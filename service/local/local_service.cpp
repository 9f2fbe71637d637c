#include "local/local_service.h"

#include <csignal>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "collective/mpi.h"
#include "device/gpus.h"
#include "http/client.h"
#include "protocol/file_names.h"
#include "results/job_metadata.h"
#include "results/publishing.h"
#include "spec/spec_validation.h"
#include "train/training_plan.h"

namespace lockstep {
namespace {

FileDescriptor lockOutputDirectory(const Path& directory) {
  makeDirectory(directory);
  std::optional<FileDescriptor> lock = tryLockDirectory(directory);
  if (!lock) throw InputError("{} is in use by a job that is running", directory.string());
  return std::move(*lock);
}

// Returns the pod's process if it is still running. It polls instead of calling wait(), because
// reaping a child would discard the exit status that LocalPlatform needs.
std::optional<Process> findRunningProcess(const PodRecord& pod) {
  std::optional<Process> process = Process::adopt(pod.pid, pod.startTime);
  if (!process) return std::nullopt;
  pollfd exited = process->getPollFd();
  return pollUntil({&exited, 1}, Clock::now()) ? std::nullopt : std::move(process);
}

// Performs the checks that are possible before any pod starts, and returns the job's size.
JobSize validateLocalRun(const JobSpec& spec, const StoredPreprocessing& stored) {
  if (spec.isCommand()) return {};
  const TrainingPlan plan(spec, stored);
  const int workers = isUnderMpirun() ? getWorkersPerHost(spec) : spec.workers();
  plan.checkFitsHostMemory(spec, workers);
  if (spec.sync.backend == "mpi") checkHasMpi();
  if (const size_t droppedRowCount = plan.sources.droppedRows(); droppedRowCount > 0) {
    logLine("{}: {} rows have an empty field, and are dropped", spec.data.train.csv,
            droppedRowCount);
  }
  for (const std::string& warning : plan.sources.getWarnings()) logLine("{}", warning);
  if (spec.usesGpus()) checkGpuCount(workers);
  return {.parameterCount = plan.network.countParameters(),
          .stepsPerEpoch = plan.order.stepsPerEpoch()};
}

}  // namespace

LocalService::LocalService(Options options)
    : options_(std::move(options)),
      database_(options_.artifacts == nullptr ? Path() : options_.artifacts->root() / "jobs.db"),
      quota_(options_.maxWorkers) {
  // Ignore SIGHUP, so that the pods inherit SIG_IGN: systemd sends it right after SIGTERM, which
  // would kill them before they have saved a checkpoint. An existing SignalQueue in this process
  // still receives the signal.
  std::signal(SIGHUP, SIG_IGN);
}

std::optional<std::string> LocalService::findExpectedUrl() {
  for (const JobRecord& record : database_.listJobs()) {
    for (const PodRecord& pod : database_.listPods(record.uid)) {
      if (findRunningProcess(pod)) return pod.serviceUrl;
    }
  }
  return std::nullopt;
}

int LocalService::choosePort(const std::string& address, int requestedPort) {
  const std::optional<std::string> url = findExpectedUrl();
  if (!url) return requestedPort;
  const http::Url expected(*url);
  if (expected.host != address || (requestedPort != 0 && requestedPort != expected.port)) {
    throw InputError("pods are running, and expect the service at {}; listen there", *url);
  }
  return expected.port;
}

void LocalService::terminatePods() {
  for (const JobRecord& record : database_.listJobs()) {
    for (const PodRecord& pod : database_.listPods(record.uid)) {
      if (const std::optional<Process> process = findRunningProcess(pod)) process->signal(SIGTERM);
    }
  }
}

void LocalService::start(const std::string& url) {
  url_ = url;
  // Deletes the records of rejected submissions: an insert whose fsync failed may still have been
  // committed, although create() then removed the job's directory.
  for (const JobRecord& record : database_.listJobs()) {
    if (record.state.nextPodNumber == 0 && !exists(getJobDirectory(record))) {
      database_.deleteJob(record.uid);
    }
  }
  std::vector<JobRecord> records = database_.listJobs();
  // A pod that ended while no service was running, as at a reboot, does not count as a crash.
  for (JobRecord& record : records) {
    for (const PodRecord& pod : database_.listPods(record.uid)) {
      if (!findRunningProcess(pod)) record.state.stoppingPods.insert(pod.number);
    }
  }
  // All running pods must be counted in the quota before any job may start new ones.
  std::map<std::string, std::unique_ptr<Platform>> platforms;
  for (const JobRecord& record : records) {
    platforms[record.uid] = makePlatform(record, getJobDirectory(record));
  }
  for (const JobRecord& record : records) {
    const Path directory = getJobDirectory(record);
    jobs_.add(std::make_shared<Job>(record, directory, lockOutputDirectory(directory),
                                    std::move(platforms[record.uid]), shutdown_.get_token()));
  }
  jobs_.markReady();
}

Path LocalService::getJobDirectory(const JobRecord& record) const {
  return options_.artifacts->getJobDirectory(record.manifest.namespaceName(),
                                             record.manifest.name(), record.uid);
}

std::unique_ptr<Platform> LocalService::makePlatform(const JobRecord& record,
                                                     const Path& directory) {
  return std::make_unique<LocalPlatform>(
      database_, quota_, record,
      PodOptions{
          .serviceUrl = url_,
          .wrapper = options_.podWrapper,
          .directory = directory,
          .stateDirectory = options_.artifacts == nullptr ? Path() : options_.artifacts->root(),
          .outlivesService = options_.artifacts != nullptr});
}

void LocalService::checkWorkerQuota(const JobSpec& spec) const {
  if (spec.workers() > quota_.capacity()) {
    throw ResourceExhausted(
        "spec.replicas: the job needs {} workers, but the service's --max-workers is {}",
        spec.workers(), quota_.capacity());
  }
}

void LocalService::checkCapacity(const Manifest& manifest, const JobSize& size) const {
  checkWorkerQuota(manifest.spec());
  checkStorage(*options_.artifacts, manifest, size);
}

Path LocalService::findResumeFromDirectory(const Manifest& manifest, const Path& directory) const {
  const std::string& name = manifest.spec().resumeFrom;
  if (options_.artifacts != nullptr) {
    return options_.artifacts->findLatestJobDirectory(manifest.namespaceName(), name, directory);
  }
  return weakly_canonical(absolute(directory) / "..") / name;
}

StoredPreprocessing LocalService::findCsvPreprocessing(const Manifest& manifest,
                                                       const Path& directory, bool fresh) const {
  if (manifest.spec().data.train.csv.empty()) return {};
  if (!directory.empty() && !fresh && canResumeInDirectory(directory, manifest)) {
    return readStoredPreprocessing(directory);
  }
  if (manifest.spec().resumeFrom.empty()) return {};
  return withContext("spec.resumeFrom", [&] {
    return readInheritedPreprocessing(findResumeFromDirectory(manifest, directory));
  });
}

void LocalService::applyResumeFrom(const JobRecord& record, const Path& directory) const {
  if (record.manifest.spec().resumeFrom.empty()) return;
  const Path sourceDirectory = findResumeFromDirectory(record.manifest, directory);
  withContext("spec.resumeFrom",
              [&] { inheritCheckpoints(directory, sourceDirectory, record.status.totalSteps); });
}

JobHandle LocalService::create(const Manifest& manifest, const Path& directory, bool fresh) {
  const std::scoped_lock lock(changeMutex_);
  if (jobs_.find(manifest.namespaceName(), manifest.name())) return nullptr;
  checkWorkerQuota(manifest.spec());
  const JobSize size =
      validateLocalRun(manifest.spec(), findCsvPreprocessing(manifest, directory, fresh));
  if (directory.empty()) checkStorage(*options_.artifacts, manifest, size);
  JobRecord record{
      .uid = generateRandomToken(), .manifest = manifest, .secret = generateRandomToken()};
  record.state.stepsPerEpoch = size.stepsPerEpoch;
  record.status.totalSteps = manifest.spec().training.totalSteps(record.state.stepsPerEpoch);

  const Path output = directory.empty() ? getJobDirectory(record) : directory;
  FileDescriptor directoryLock = lockOutputDirectory(output);
  if (!directory.empty()) checkOutputDirectorySpace(output, manifest.spec(), size, !fresh);
  if (const std::optional<Path> archive = fresh ? archiveOutput(output) : std::nullopt) {
    logLine("{}: the earlier results are now in {}", manifest.name(), archive->string());
  }
  try {
    record.manifest = initializeOutputDirectory(output, manifest, record.status.totalSteps);
    applyResumeFrom(record, output);
    record.status.step = std::max<int64_t>(findLatestCheckpoint(listOutputFiles(output)).step, 0);
    database_.insertJob(record);
  } catch (const InputError&) {
    if (directory.empty()) removeJobDirectory(output);
    throw;
  }
  const Path absolute = std::filesystem::absolute(output);
  auto job = std::make_shared<Job>(record, absolute, std::move(directoryLock),
                                   makePlatform(record, absolute), shutdown_.get_token());
  jobs_.add(job);
  return job;
}

void LocalService::patch(Job& job, const std::string& mergePatch) {
  const std::scoped_lock lock(changeMutex_);
  if (job.deletionState() != DeletionState::Active) {
    throw InputError("the job has just been deleted");
  }
  const Manifest before = job.manifest();
  const Manifest after = before.applyPatch(mergePatch);
  const TrainingSpec& training = after.spec().training;
  // Suspending or scaling down skips validation, so that it works even if the input files are gone.
  if (after.spec().replicas > before.spec().replicas || training != before.spec().training ||
      after.spec().getPodLaunchConfig().launcher != before.spec().getPodLaunchConfig().launcher) {
    checkWorkerQuota(after.spec());
    const int64_t totalSteps = training.totalSteps(
        validateLocalRun(after.spec(), readStoredPreprocessing(job.directory())).stepsPerEpoch);
    if (const int64_t step = job.status().step; step > totalSteps && !after.spec().isCommand()) {
      throw InputError("spec.training: the job has reached step {}, so it cannot end at step {}",
                       step, totalSteps);
    }
  }
  database_.storeManifest(job.uid(), after, DeletionState::Active);
  job.updateManifest(after);
}

void LocalService::remove(Job& job, DeletionState deletionState) {
  const std::scoped_lock lock(changeMutex_);
  if (job.deletionState() == DeletionState::Purged) return;
  database_.storeManifest(job.uid(), job.manifest().withSuspend(), deletionState);
  job.markDeleted(deletionState);
}

void LocalService::purge(const Job& job) {
  const std::scoped_lock lock(changeMutex_);
  // The database record is deleted last, so that an interrupted purge is retried.
  removeJobDirectory(job.directory());
  database_.deleteJob(job.uid());
  jobs_.erase(job.uid());
}

void LocalService::collectGarbage() {
  for (const JobHandle& job : jobs_.list(DeletionState::Active)) {
    if (job->isTtlExpired()) remove(*job, DeletionState::Deleted);
  }
  for (const JobHandle& job : jobs_.list(DeletionState::Purged)) {
    if (job->isStopped()) purge(*job);
  }
}

}  // namespace lockstep
