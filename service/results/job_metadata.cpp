#include "results/job_metadata.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/checksum.h"
#include "base/error.h"
#include "base/machine.h"
#include "formats/safetensors.h"
#include "protocol/file_names.h"
#include "protocol/json.h"
#include "results/publishing.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr int kFormatVersion = 1;

struct JobMetadata {
  Manifest manifest;
  Checksums checksums;
};

std::string readMetadataText(const Path& directory) {
  return readText(directory / kJobMetadataFile, kMaxJobMetadataBytes);
}

JobMetadata parseMetadata(const std::string& text, const std::string& file) try {
  const Json stored = parseWithDepthLimit(text);
  if (stored.at("format") != kFormatVersion) {
    throw InputError(
        "{} has format version {}, but this release supports version {}; upgrade Lockstep", file,
        stored.at("format").dump(), kFormatVersion);
  }
  return {withContext(file, [&] { return Manifest::parse(toJsonString(stored.at("job"))); }),
          stored.at("checksums")};
} catch (const Json::exception& error) {
  throw DataLoss("{} is corrupt, or was not written by Lockstep: {}", file, error.what());
}

JobMetadata readMetadata(const Path& directory) {
  return parseMetadata(readMetadataText(directory), directory / kJobMetadataFile);
}

void writeMetadata(const Path& directory, const JobMetadata& metadata) {
  // The nonce makes each job.json unique, so that two jobs with the same spec can be told apart.
  const Json stored{{"format", kFormatVersion},
                    {"job", metadata.manifest.document()},
                    {"checksums", metadata.checksums},
                    {"nonce", generateRandomToken(8)}};
  replaceFile(directory / kJobMetadataFile, toJsonString(stored, 2) + "\n",
              Durability::SurvivesPowerLoss);
}

void checkSameInputs(const JobMetadata& stored, const JobMetadata& requested) {
  for (const auto& [field, path] : requested.manifest.files()) {
    if (!stored.checksums.contains(field) || !requested.checksums.contains(field) ||
        stored.checksums.at(field) != requested.checksums.at(field)) {
      throw InputError("{} ({}) has changed since the job began; restore it to resume the job",
                       field, path.string());
    }
  }
}

void checkCheckpointNotPastEnd(const FileListing& files, int64_t totalSteps) {
  if (const int64_t step = findLatestCheckpoint(files).step; step > totalSteps) {
    throw InputError("its latest checkpoint is at step {}, but the job would end at step {}", step,
                     totalSteps);
  }
}

// Returns the requested manifest, with the settings that were resolved when the directory's job was
// created. Returns nullopt if the directory has no training output to resume. Throws an InputError
// if the directory belongs to a different job.
std::optional<Manifest> resolveResumedManifest(const PvcListing& directory,
                                               const JobMetadata& requested) {
  const FileListing& files = directory.files;
  if (!files.contains(kJobMetadataFile)) {
    // Lockstep writes config.json only for GPT-2 models, so for other models that file is no
    // conflict.
    for (const auto& [name, bytes] : files) {
      if (name == kModelConfigFile && !requested.manifest.spec().model.gpt2) continue;
      throw InputError("it contains {}, which Lockstep did not write", name);
    }
    return std::nullopt;
  }
  const JobMetadata stored = parseMetadata(directory.jobMetadata, kJobMetadataFile);
  const auto isTrainingOutput = [](const auto& file) {
    return file.second > 0 && (file.first == kModelFile || file.first == kStepLogFile ||
                               file.first.starts_with(kCheckpointDirectory));
  };
  const bool isCommandJob = stored.manifest.spec().isCommand();
  if (std::ranges::none_of(files, isTrainingOutput) && !isCommandJob) return std::nullopt;
  const auto checkSameJob = [&](const Manifest& manifest) {
    const auto field = stored.manifest.findImmutableDifference(manifest);
    if (!field || (&manifest == &requested.manifest && field == "spec.sync.compression.method")) {
      return;
    }
    throw InputError("it contains a job that differs in {}", *field);
  };
  // Check before withResumedSettings(), because the microBatchSize and codec of a different job may
  // be invalid for this manifest.
  checkSameJob(requested.manifest);
  const JobSpec& previous = stored.manifest.spec();
  Manifest resumed = requested.manifest.withResumedSettings(previous.training.microBatchSize,
                                                            std::string(previous.sync.codecName()));
  checkSameJob(resumed);
  checkSameInputs(stored, requested);
  if (!isCommandJob && files.contains(kModelFile) && !findLatestCheckpoint(files).exists()) {
    throw InputError("it contains a model, but no checkpoint to resume from");
  }
  return resumed;
}

// Returns the manifest fields that determine the tensors in the job's checkpoints.
Json getCheckpointLayout(const Manifest& manifest) {
  const JobSpec& spec = manifest.spec();
  const bool isSgd = spec.optimizer.type == "sgd";
  return {{"spec.model.layers", spec.model.layers},
          {"spec.model.gpt2", spec.model.gpt2},
          // Pretrained GPT-2 weights determine the size of the position embedding.
          {"spec.model.weights", spec.model.gpt2 && !spec.model.weights.empty()},
          {"spec.sync.strategy", spec.sync.hasOuterMomentum()},
          {"spec.optimizer", {isSgd, spec.optimizer.momentum > 0}}};
}

Checksums computeInputChecksums(const Manifest& manifest) {
  Checksums checksums;
  for (const auto& [field, path] : manifest.files()) checksums[field] = computeFileChecksum(path);
  return checksums;
}

void inheritPreprocessing(const Path& directory, const Path& previous) {
  const JobMetadata job = readMetadata(directory);
  if (!hasFittedPreprocessing(job.manifest.spec())) return;
  if (const std::string text = readInheritedPreprocessing(previous).modelMetadata; !text.empty()) {
    return replaceFile(directory / kPreprocessingFile, text, Durability::SurvivesPowerLoss);
  }
  applyFileOps(directory, {{FileOp::Kind::Remove, kPreprocessingFile}});
  // `previous` stored no preprocessing, so the new job must fit it again. That matches the
  // inherited checkpoints only if both jobs have the same training file.
  const JobMetadata other = readMetadata(previous);
  const char* field =
      job.manifest.spec().data.train.csv.empty() ? "spec.data.train.inputs" : "spec.data.train.csv";
  const bool isSameFile = job.checksums.contains(field) && other.checksums.contains(field) &&
                          job.checksums.at(field) == other.checksums.at(field);
  if (isSameFile || !hasFittedPreprocessing(other.manifest.spec())) return;
  throw InputError(
      "{} has not stored how it encoded its data; resume that job once, and then retry",
      other.manifest.name());
}

// Returns the path prefix for archives of `directory`. An archive is a sibling of the directory, or
// a subdirectory if the directory is a mount point or its parent is not writable.
std::string getArchivePrefix(const Path& directory) {
  const Path canonicalPath = fs::canonical(directory);
  struct statx status{};
  const bool isMountPoint = statx(AT_FDCWD, canonicalPath.c_str(), 0, 0, &status) == 0 &&
                            (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
  return canonicalPath.string() +
         (isMountPoint || access(canonicalPath.parent_path().c_str(), W_OK) != 0 ? "/old-"
                                                                                 : ".old-");
}

}  // namespace

Manifest initializeOutputDirectory(const Path& directory, const Manifest& manifest,
                                   int64_t totalSteps) {
  JobMetadata requested{manifest, computeInputChecksums(manifest)};
  try {
    PvcListing snapshot = readPvcListing(directory);
    // Every file in the output directory of a command job counts as a result.
    for (const auto& file :
         manifest.spec().isCommand() ? listFilesRecursively(directory) : FileListing()) {
      if (!file.first.starts_with('.')) snapshot.files.insert(file);
    }
    requested.manifest = resolveResumedManifest(snapshot, requested).value_or(manifest);
    if (!manifest.spec().isCommand()) checkCheckpointNotPastEnd(snapshot.files, totalSteps);
  } catch (const InputError& error) {
    throw InputError(
        "cannot use {}: {}; choose another --output, or pass --fresh to archive its contents",
        directory.string(), error.what());
  }
  writeMetadata(directory, requested);
  return requested.manifest;
}

void initializeWithoutChecksums(const Path& directory, const Manifest& manifest) {
  if (!fs::exists(directory / kJobMetadataFile)) writeMetadata(directory, {manifest});
}

Manifest readJobManifest(const Path& directory) {
  return readMetadata(directory).manifest;
}

void checkInputChecksums(const Path& directory, const Checksums& checksums) {
  const JobMetadata stored = readMetadata(directory);
  JobMetadata reported{stored.manifest};
  for (const auto& [field, path] : stored.manifest.files()) {
    if (checksums.contains(field)) reported.checksums[field] = checksums.at(field).substr(0, 64);
  }
  if (stored.checksums.empty()) return writeMetadata(directory, reported);
  checkSameInputs(stored, reported);
}

bool isOwnedByJob(const Path& directory, const PvcListing& pvc) {
  return pvc.jobMetadata == readMetadataText(directory);
}

FileOps planPvcInitialization(const Path& directory, const PvcListing& pvc) {
  if (isOwnedByJob(directory, pvc)) return {};
  try {
    resolveResumedManifest(pvc, readMetadata(directory));
  } catch (const InputError& error) {
    throw InputError("spec.output: cannot use the directory: {}; choose another path",
                     error.what());
  }
  // The previous job's logs are archived, so that this job starts with empty logs.
  const Path archive = "logs-before-" + Json::parse(readMetadataText(directory)).value("nonce", "");
  FileOps operations;
  for (const char* log : kLogFiles) {
    if (pvc.files.contains(log)) {
      operations.push_back({FileOp::Kind::MoveIfAbsent, log, archive / log});
    }
  }
  operations.push_back({FileOp::Kind::Replace, kJobMetadataFile, readMetadataText(directory)});
  return operations;
}

bool canResumeInDirectory(const Path& directory, const Manifest& manifest) try {
  return resolveResumedManifest(readPvcListing(directory),
                                {manifest, computeInputChecksums(manifest)})
      .has_value();
} catch (const InputError&) {
  return false;  // initializeOutputDirectory() reports the cause.
}

StoredPreprocessing readInheritedPreprocessing(const Path& previous) {
  StoredPreprocessing stored = readStoredPreprocessing(previous);
  if (stored.hasCheckpoint && stored.modelMetadata.empty() && fs::exists(previous / kModelFile)) {
    TensorMetadata metadata = SafetensorsFile(previous / kModelFile).metadata();
    stored.modelMetadata = metadata[kModelMetadataKey];
  }
  return stored;
}

void inheritCheckpoints(const Path& directory, const Path& previous, int64_t totalSteps) {
  if (findLatestCheckpoint(listOutputFiles(directory)).exists()) return;
  const FileListing files = listOutputFiles(previous);
  if (!files.contains(kJobMetadataFile)) throw InputError("no job with this name has results");
  const Manifest job = readJobManifest(previous);
  if (!findLatestCheckpoint(files).exists()) {
    throw InputError("{} has {}", job.name(),
                     job.spec().output.claim.empty()
                         ? "no intact checkpoint"
                         : "its checkpoints on a PVC, which resumeFrom cannot read");
  }
  const Json current = getCheckpointLayout(readJobManifest(directory));
  const Json other = getCheckpointLayout(job);
  for (const auto& field : current.items()) {
    if (other.at(field.key()) != field.value()) {
      throw InputError("{} differs in {}", job.name(), field.key());
    }
  }
  checkCheckpointNotPastEnd(files, totalSteps);
  inheritPreprocessing(directory, previous);
  makeDirectory(directory / kCheckpointDirectory);
  // The latest checkpoint is linked first, so that a crash in this loop cannot leave only older
  // ones. The older ones are fallbacks in case the latest is corrupt.
  const std::set<StateVersion> versions = listCheckpoints(files);
  for (auto version = versions.rbegin(); version != versions.rend(); ++version) {
    const Path name = getCheckpointPath(*version);
    std::error_code error;
    fs::create_hard_link(previous / name, directory / name, error);
    if (error && version == versions.rbegin()) {
      throw Unavailable("cannot link {}: {}", (previous / name).string(), error.message());
    }
  }
}

std::optional<Path> archiveOutput(const Path& directory) {
  // Command and GPT-2 jobs are detected by substring search, which also works on a corrupt
  // job.json.
  const std::string metadata = readPvcListing(directory).jobMetadata;
  std::vector<std::string> entries(kOutputEntries.begin(), kOutputEntries.end());
  if (metadata.contains("\n      \"command\": [")) {
    for (const auto& entry : fs::directory_iterator(directory)) {
      const std::string name = entry.path().filename();
      if (name != kJobMetadataFile && !name.starts_with("old-"))
        entries.insert(entries.begin(), name);
    }
  } else if (!metadata.contains(R"("gpt2": {)")) {
    std::erase(entries, kModelConfigFile);
  }
  const auto isPresent = [&](const std::string& entry) { return fs::exists(directory / entry); };
  if (std::ranges::none_of(entries, isPresent)) return std::nullopt;
  Path archive;
  for (int number = 1; archive.empty() || fs::exists(archive); ++number) {
    archive = getArchivePrefix(directory) + std::to_string(number);
  }
  makeDirectory(archive);
  for (const std::string& entry : entries) {
    if (isPresent(entry)) moveFile(directory / entry, archive / entry);
  }
  return archive;
}

}  // namespace lockstep
