#pragma once

#include "data/csv_values.h"
#include "data/dataset.h"
#include "data/number_format.h"

// Loads samples from CSV. Each function throws one InputError that names the file and every error
// in it, where possible with the row, the column and the manifest field that would resolve it.

namespace lockstep {

// How a row with a missing value is handled.
enum class MissingValuePolicy : uint8_t { Error, Mean, Drop };

// A numeric column is one feature. A categorical column is one-hot encoded.
struct CsvColumn {
  std::string name;
  std::vector<std::string> categories;  // Empty for a numeric column.
  NumberFormat format;

  size_t featureCount() const { return std::max<size_t>(categories.size(), 1); }
};

// The encoding fitted on the training file, which maps any other file to the same features.
struct CsvEncoding {
  std::vector<CsvColumn> columns;
  std::vector<std::string> classes;  // Empty if the labels are used as numbers.
  NumberFormat labelFormat;
  MissingValuePolicy missing = MissingValuePolicy::Error;
  std::vector<double> means;  // The mean of each feature, if missing values are imputed.

  size_t countFeatures() const;
};

struct CsvOptions {
  std::string label;
  std::vector<std::string> ignored;
  std::vector<std::string> categorical;
  MissingValuePolicy missing = MissingValuePolicy::Error;
  LossKind loss = LossKind::CrossEntropy;
  double validationFraction = 0;  // The validation rows are excluded from the means.
  bool usesOffsets = false;       // If true, the samples have Samples::offsets.
  bool rejectsTotalsRow = true;
  CaseFolding caseFolding = CaseFolding::Unicode;
  // The encoding of the checkpoint that the job resumes from, which is kept instead of fitted. Its
  // classes are kept only with `keepsClasses`.
  const CsvEncoding* resumedEncoding = nullptr;
  bool keepsClasses = true;
};

std::pair<CsvEncoding, Samples> fitEncoder(const Path& file, const CsvOptions& options);

struct CsvReadOptions {
  // The name of the label column. If it is empty, no labels are returned, and a row that
  // MissingValuePolicy::Drop would drop is kept with NaN in every feature.
  std::string label;
  // If not empty, offsets[i] is subtracted from feature i, unless that feature is categorical.
  std::span<const double> offsets;
  // The names of the columns to return in CsvTable::textColumns. It requires an empty `label`.
  std::span<const std::string> textColumns;
};

struct CsvTable {
  Samples samples;
  // In each column, element 0 is the name in the file's header, followed by one field per sample.
  std::vector<std::vector<std::string>> textColumns;
};

// Encodes `file`, whose columns may be reordered or include extra ones. An unseen category is
// encoded as all zeros.
CsvTable readCsv(const Path& file, const CsvEncoding& encoding, const CsvReadOptions& options);

}  // namespace lockstep
