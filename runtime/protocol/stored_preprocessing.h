#pragma once

#include <string>

#include "base/file.h"
#include "spec/job_spec.h"

namespace lockstep {

// How the inputs were encoded and standardized for the checkpoints in an output directory. A job
// that resumes from those checkpoints must use the same preprocessing.
struct StoredPreprocessing {
  bool hasCheckpoint = false;
  // The content of preprocessing.json. It is empty if there is no checkpoint, or no such file.
  std::string modelMetadata;
};

// Returns true if the job's preprocessing depends on its training data, and so must be stored.
inline bool hasFittedPreprocessing(const JobSpec& spec) {
  return !spec.data.train.csv.empty() || spec.data.standardize;
}

StoredPreprocessing readStoredPreprocessing(const Path& outputDirectory);

}  // namespace lockstep
