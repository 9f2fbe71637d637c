#include "coordinator/publisher.h"

#include <algorithm>
#include <functional>

#include "base/error.h"
#include "protocol/file_names.h"
#include "results/job_metadata.h"
#include "results/mirror.h"
#include "results/publishing.h"

namespace lockstep {
namespace {

constexpr const char* kOwnedByAnotherJob =
    "spec.output: another job has taken over the directory; give each job its own path";

}  // namespace

bool hadCheckpoint(const Path& outputDirectory, const StepLog& stepLog) {
  return hasQuarantinedCheckpoint(listOutputFiles(outputDirectory)) ||
         (stepLog.last().step > 0 && !exists(outputDirectory / kFirstCheckpointPendingFile));
}

void Publisher::markFirstCheckpointPending() const {
  const OutputFile marker(directory_ / kFirstCheckpointPendingFile);
}

template <typename Function, typename... Args>
auto Publisher::callCore(Function function, const Args&... args) {
  const std::scoped_lock lock(coreMutex_);
  return std::invoke(function, core_, args...);
}

bool Publisher::isOwnedByAnotherJob(const OptionalPvc& pvc) const {
  return pvc && !isOwnedByJob(directory_, *pvc);
}

FileListing Publisher::listFiles(const OptionalPvc& pvc) const {
  return pvc ? pvc->files : listOutputFiles(directory_);
}

FileOps Publisher::applyOrDelegate(const OptionalPvc& pvc, FileOps operations) const {
  if (pvc) return operations;
  applyFileOps(directory_, operations);
  return {};
}

void Publisher::discardStagedFiles(const std::set<int>& livePods) {
  const std::scoped_lock lock(mutex_);
  applyFileOps(directory_, planDiscardStaged(listOutputFiles(directory_), livePods));
}

FileOpsResponse Publisher::handleInputChecksums(const InputChecksumsRequest& request) try {
  const std::scoped_lock lock(mutex_);
  checkInputChecksums(directory_, request.checksums);
  const OptionalPvc& pvc = request.pvcListing;
  if (isOwnedByAnotherJob(pvc)) return {planPvcInitialization(directory_, *pvc)};
  FileOps operations;
  if (request.preprocessingWriter) {
    operations = planPublishPreprocessing(listFiles(pvc), *request.preprocessingWriter);
  }
  if (pvc) {
    operations.append_range(
        planDiscardStaged(pvc->files, callCore(&CoordinatorCore::getPodNumbers)));
  }
  return {applyOrDelegate(pvc, std::move(operations))};
} catch (const InputError& error) {
  // An I/O error does not mean that the inputs are invalid, so it is rethrown to fail the job with
  // its own ErrorCode.
  if (error.code() != ErrorCode::InvalidInput) throw;
  return {.errorMessage = error.what()};
}

FileOpsResponse Publisher::handleCheckpointWritten(const CheckpointWritten& request) {
  const std::scoped_lock lock(mutex_);
  const OptionalPvc& pvc = request.pvcListing;
  if (isOwnedByAnotherJob(pvc)) return {.errorMessage = kOwnedByAnotherJob};
  if (!callCore(&CoordinatorCore::acceptCheckpoint, request)) return {};
  const size_t keepCount = callCore(&CoordinatorCore::spec).checkpoint.keep;
  // The steps before a checkpoint are never recomputed, so their records must be durable first.
  stepLog_.sync();
  const FileListing files = listFiles(pvc);
  FileOps plan = planPublishCheckpoint(files, request.version, request.report.worker, keepCount);
  if (!plan.empty() && !callCore(&CoordinatorCore::hasSucceeded)) {
    plan.append_range(planRenameOutdatedModel(files, request.version));
  }
  const FileOps operations = applyOrDelegate(pvc, std::move(plan));
  const StateVersion latest = findLatestCheckpoint(listFiles(pvc));
  callCore(&CoordinatorCore::onCheckpointPublished, latest);
  if (latest.exists()) {
    applyFileOps(directory_, {{FileOp::Kind::Remove, kFirstCheckpointPendingFile}});
  }
  return {operations};
}

FileOpsResponse Publisher::handleCorruptCheckpoint(const CheckpointCorrupt& request) {
  const std::scoped_lock lock(mutex_);
  const OptionalPvc& pvc = request.pvcListing;
  if (isOwnedByAnotherJob(pvc)) return {.errorMessage = kOwnedByAnotherJob};
  const FileOps operations = applyOrDelegate(pvc, planQuarantine(listFiles(pvc), request.version));
  if (!operations.empty()) return {operations};
  callCore(&CoordinatorCore::onCheckpointQuarantined, request,
           findLatestCheckpoint(listFiles(pvc)));
  return {};
}

FileOpsResponse Publisher::handleModelWritten(const ModelWritten& request) {
  const std::scoped_lock lock(mutex_);
  const OptionalPvc& pvc = request.pvcListing;
  if (isOwnedByAnotherJob(pvc)) return {.errorMessage = kOwnedByAnotherJob};
  if (!callCore(&CoordinatorCore::acceptModel, request)) return {};
  const FileOps operations =
      applyOrDelegate(pvc, planPublishModel(listFiles(pvc), request.version, request.report.worker,
                                            request.configuration));
  if (!operations.empty() || !listFiles(pvc).contains(kModelFile)) return {operations};
  callCore(&CoordinatorCore::onModelPublished, request);
  return {};
}

MirrorResponse Publisher::handleMirror(const MirrorRequest& request) {
  using enum CoordinatorCore::MirrorAction;
  if (!isOwnedByJob(directory_, request.pvcListing)) return {.isDone = true};
  const auto action = callCore(&CoordinatorCore::handleMirror, request.pod);
  if (action == Wait || action == Finish) return {.isDone = action == Finish};
  const bool isFinal = action == CopyFinal;
  const FileOps operations = planMirror(directory_, request.pvcListing.files, isFinal);
  return {operations,
          isFinal && !std::ranges::contains(operations, FileOp::Kind::WriteAt, &FileOp::kind)};
}

}  // namespace lockstep
