#pragma once

#include <array>
#include <cstddef>

// The names of Lockstep's files in an output directory. docs/output.md describes their formats.

namespace lockstep {

constexpr const char* kJobMetadataFile = "job.json";
constexpr const char* kModelFile = "model.safetensors";
constexpr const char* kPreviousModelFile = "previous-model.safetensors";
constexpr const char* kModelConfigFile = "config.json";
constexpr const char* kPreprocessingFile = "preprocessing.json";
constexpr const char* kStatusFile = "status.json";
constexpr const char* kStepLogFile = "metrics.jsonl";
constexpr const char* kTimelineFile = "timeline.jsonl";
constexpr const char* kReportFile = "report.html";
constexpr const char* kLogFile = "job.log";
constexpr const char* kCheckpointDirectory = "checkpoints";
constexpr const char* kStagingDirectory = ".staging";
// This file exists from a job's start at step 0 until its first checkpoint is in checkpoints/.
constexpr const char* kFirstCheckpointPendingFile = ".checkpoints.pending";

// The key of the ModelMetadata in the model file's metadata.
constexpr const char* kModelMetadataKey = "lockstep.model";

constexpr size_t kMaxJobMetadataBytes = 4'000'000;

inline constexpr std::array kLogFiles{kStepLogFile, kTimelineFile, kLogFile};

// The top-level entries that Lockstep writes. An earlier run is archived by moving them in this
// order. job.json comes last, so that a partially archived directory still identifies its job.
inline constexpr std::array kOutputEntries{
    kModelFile,           kPreviousModelFile, kModelConfigFile,  kStatusFile,
    kStepLogFile,         kTimelineFile,      kReportFile,       kLogFile,
    kCheckpointDirectory, kPreprocessingFile, kStagingDirectory, kJobMetadataFile};

}  // namespace lockstep
