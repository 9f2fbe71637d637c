#pragma once

#include <cstdint>
#include <vector>

#include "base/typed_span.h"

namespace lockstep {

// Maps each position of each step's global batch to a sample index. It is a pure function of the
// seed, so it is independent of the number of workers and needs no index table.
struct SampleOrder {
  size_t samples = 0;
  size_t batchSize = 0;
  bool shuffle = false;
  bool dropLast = false;
  uint64_t seed = 0;

  int64_t stepsPerEpoch() const;
  // These two functions describe the step that follows `stepsDone` completed steps.
  size_t getBatchSize(int64_t stepsDone) const;
  void getSampleIndices(int64_t stepsDone, IndexRange positions,
                        std::vector<size_t>& indices) const;
};

// Splits a file's rows into training and validation sets. It divides the rows into equal strata and
// takes one validation row from each, so a sorted file still gives a representative sample. The
// split uses no seed, and the training rows keep their order.
class ValidationSplit {
 public:
  ValidationSplit(size_t rowCount, double fraction);

  size_t validationCount() const { return validationCount_; }
  size_t trainCount() const { return rowCount_ - validationCount_; }
  // These map an index within the validation or training set to a row of the file.
  size_t getValidationRow(size_t index) const;
  size_t getTrainRow(size_t index) const;

 private:
  size_t rowCount_;
  size_t validationCount_;
};

}  // namespace lockstep
