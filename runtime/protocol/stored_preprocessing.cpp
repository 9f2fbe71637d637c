#include "protocol/stored_preprocessing.h"

#include <algorithm>

#include "protocol/file_names.h"
#include "protocol/messages.h"

namespace lockstep {

StoredPreprocessing readStoredPreprocessing(const Path& outputDirectory) {
  constexpr size_t kMaxBytes = size_t{1} << 30;
  const auto isCheckpoint = [](const auto& file) {
    const std::optional<StateVersion> version = parseCheckpointName(Path(file.first).filename());
    return version && file.first == getCheckpointPath(*version);
  };
  if (std::ranges::none_of(listOutputFiles(outputDirectory), isCheckpoint)) return {};
  // preprocessing.json is created before the first checkpoint. Looking it up after the listing
  // therefore cannot miss the file of a checkpoint that was written concurrently.
  const Path file = outputDirectory / kPreprocessingFile;
  return {.hasCheckpoint = true, .modelMetadata = exists(file) ? readText(file, kMaxBytes) : ""};
}

}  // namespace lockstep
