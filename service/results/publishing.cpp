#include "results/publishing.h"

#include <algorithm>

#include "protocol/file_names.h"

namespace lockstep {
namespace {

using enum FileOp::Kind;

constexpr const char* kQuarantineSuffix = ".damaged";

std::string getStagedPath(const std::string& name) {
  return Path(kStagingDirectory) / name;
}

}  // namespace

std::set<StateVersion> listCheckpoints(const FileListing& files) {
  std::set<StateVersion> versions;
  for (const auto& [name, bytes] : files) {
    const std::optional<StateVersion> version = parseCheckpointName(Path(name).filename());
    if (version && name == getCheckpointPath(*version)) versions.insert(*version);
  }
  return versions;
}

StateVersion findLatestCheckpoint(const FileListing& files) {
  const std::set<StateVersion> versions = listCheckpoints(files);
  return versions.empty() ? StateVersion() : *versions.rbegin();
}

bool hasQuarantinedCheckpoint(const FileListing& files) {
  return std::ranges::any_of(files, [](const auto& file) {
    const Path path = file.first;
    return path.extension() == kQuarantineSuffix && parseCheckpointName(path.stem());
  });
}

FileOps planPublishCheckpoint(const FileListing& files, StateVersion version, WorkerId writer,
                              size_t keepCount) {
  const std::string file = getStagedPath(getStagedCheckpointName(version, writer));
  if (!files.contains(file)) return {};
  if (version.step <= findLatestCheckpoint(files).step) return {{Remove, file}};
  FileOps operations{{Move, file, getCheckpointPath(version)}};
  for (std::set<StateVersion> old = listCheckpoints(files); old.size() >= keepCount;
       old.erase(old.begin())) {
    operations.push_back({Remove, getCheckpointPath(*old.begin())});
  }
  return operations;
}

FileOps planRenameOutdatedModel(const FileListing& files, StateVersion version) {
  if (!files.contains(kModelFile) || version.step <= findLatestCheckpoint(files).step) return {};
  return {{Move, kModelFile, kPreviousModelFile}};
}

FileOps planPublishPreprocessing(const FileListing& files, WorkerId writer) {
  const std::string file = getStagedPath(getStagedPreprocessingName(writer));
  if (!files.contains(file)) return {};
  return {{Move, file, kPreprocessingFile}};
}

FileOps planPublishModel(const FileListing& files, StateVersion version, WorkerId writer,
                         const std::string& configuration) {
  const std::string file = getStagedPath(getStagedModelName(version, writer));
  if (!files.contains(file)) return {};
  FileOps operations;
  if (!configuration.empty()) operations.push_back({Replace, kModelConfigFile, configuration});
  operations.push_back({Move, file, kModelFile});
  if (files.contains(kPreviousModelFile)) operations.push_back({Remove, kPreviousModelFile});
  return operations;
}

FileOps planQuarantine(const FileListing& files, StateVersion corrupt) {
  const std::string file = getCheckpointPath(corrupt);
  if (!files.contains(file)) return {};
  return {{Move, file, file + kQuarantineSuffix}};
}

FileOps planDiscardStaged(const FileListing& files, const std::set<int>& livePods) {
  FileOps operations;
  for (const auto& file : files) {
    const auto isStagedBy = [&](int pod) {
      return file.first.starts_with(getStagedPath(getStagedPrefix(pod)));
    };
    if (file.first.starts_with(getStagedPath("")) && std::ranges::none_of(livePods, isStagedBy)) {
      operations.push_back({Remove, file.first});
    }
  }
  return operations;
}

}  // namespace lockstep
