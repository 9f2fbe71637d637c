#pragma once

#include <optional>

#include "protocol/stored_preprocessing.h"
#include "train/model_metadata.h"

namespace lockstep {

// The training or the validation part of spec.data. For arrays, only the headers have been read.
struct DataSource {
  std::string field;  // Such as "spec.data.train".
  SampleFiles files;
  size_t count = 0;
  Shape inputShape;  // Both shapes are those of one sample.
  Shape labelShape;
  std::optional<Samples> csv;

  Samples read() const;
  bool isSequences() const { return !files.text.empty() || !files.tokens.empty(); }
};

struct DataSources {
  // Throws an InputError that names the field or file at fault.
  DataSources(const JobSpec& spec, LossKind loss, const StoredPreprocessing& stored);

  // Returns the statistics that the resumed checkpoint was trained with, or else those of
  // `samples`, which must be read from `train`.
  FeatureStats getFeatureStats(const Samples& samples) const;

  // These three functions cover only CSV data.
  std::vector<std::string> getWarnings() const;
  size_t bytes() const;
  size_t droppedRows() const { return train.csv ? train.csv->droppedRows : 0; }

  std::optional<ModelMetadata> resumedModel;
  bool isDoublePrecision;  // See Preprocessing.
  std::optional<CsvEncoding> encoding;
  DataSource train;
  std::optional<DataSource> validation;
  ValidationSplit split;  // Splits `train` into training and validation rows.
};

// Returns the shape of one sample, given the shape of an array of samples.
Shape getSampleShape(const Shape& arrayShape);

}  // namespace lockstep
