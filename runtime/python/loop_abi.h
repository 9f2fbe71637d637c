#pragma once

#include <cstddef>
#include <cstdint>

// The structures that the elastic training loop shares with Python. lockstep/_native.py declares
// the same fields and enumerators, in the same order.
namespace lockstep {

// Python owns this structure, and may change it while it handles a LoopEvent.
struct LoopSettings {
  uint64_t sampleCount;
  uint64_t globalBatchSize;
  uint64_t microBatchSize;
  uint64_t seed;
  int64_t totalSteps;
  int64_t logEvery;
  bool shuffle;
  bool dropLast;
  bool reproducible;
  bool hasFixedMicroBatches;
  bool allowsNonFiniteGradient;  // Set if a GradScaler skips such steps.

  // The begin offset, end offset and row count of each tensor in the flat gradient. The values
  // after the last tensor are never compressed.
  const uint64_t* tensors;
  uint64_t tensorCount;
  uint64_t gradientFloats;

  uint64_t validationSampleCount;  // Zero unless the current weights have been evaluated.
  double validationLoss;
};

// The work that the protocol needs from Python.
enum class LoopEventKind : uint8_t {
  Configure,        // Fill in the LoopSettings, from `worldSize` and the strategy flags.
  BeginGeneration,  // A new set of workers holds the state. `rank` and `worldSize` are set.
  LoadBatch,        // Load the positions [begin, end) of the batch that follows `stepsDone` steps.
  Backward,         // Write or add that micro-batch's gradient, times `scale`, to `data`.
  Update,          // Apply the reduced gradient in `data`, which is null on an idle local SGD rank.
  SaveState,       // Set `data` and `size` to the serialized state.
  LoadState,       // Load the state in `data`.
  SaveRankState,   // Like SaveState, for the state that differs between ranks. `size` % 4 is 0.
  LoadRankState,   // Load the result of SaveRankState, in `data`.
  FlattenWeights,  // Set `data` to one fp32 buffer of all weights, in the gradient's layout.
  WriteModel,      // Write the model to the path in `data`. Set `data` to its config.json or null.
  Exit,            // The loop has ended. `rank` is -1 if this worker left before the last step.
};

// A field keeps its value until a later event sets it. Memory that Python assigns to `data` must
// stay valid until lockstepResumeLoop returns.
struct LoopEvent {
  LoopEventKind kind;
  bool isLocalSgd;
  bool isAsync;
  bool isExact;           // See SyncSpec::isExact.
  bool accumulates;       // For Backward: whether to add to `data` or to overwrite it.
  bool isFromCheckpoint;  // For LoadState: false if a peer sent the state.
  bool endsRound;         // For Update: false between two synchronizations of local SGD.
  int32_t rank;
  int32_t worldSize;
  int64_t stepsDone;
  int64_t stateStep;  // The last committed step. Under local SGD, that is the start of the round.
  uint64_t begin;
  uint64_t end;
  const void* data;
  uint64_t size;
  float scale;
  // Python sets these two for Backward: the micro-batch's mean loss, and that mean's denominator.
  float loss;
  float lossWeight;
};

// How Python has handled an event.
enum class LoopResponse : uint8_t {
  Done,
  AbandonGeneration,  // The state is unchanged. The workers rendezvous and repeat the step.
  Reject,             // The job fails without a retry. `data` is the error message.
  Cancel,             // The script has raised an exception.
};

}  // namespace lockstep
