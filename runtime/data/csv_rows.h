#pragma once

#include <map>

#include "data/csv_encoder.h"
#include "data/number_parser.h"
#include "formats/csv.h"

// Parses the rows of a CSV file into numbers, and reports parse errors.

namespace lockstep {

// Collects the errors in a file, so that one message reports all of them.
class CsvErrors {
 public:
  void add(std::string message);
  void throwIfAny() const;

 private:
  std::vector<std::string> messages_;
};

// Finds columns by name, regardless of letter case and Unicode normalization.
class CsvHeader {
 public:
  CsvHeader(const std::vector<std::string>& names, CsvErrors& errors);

  // Returns the indices of the columns named `name`. Adds an error if there is none.
  std::vector<size_t> findColumns(const std::string& name) const;
  // Adds an error, and returns nullopt, unless exactly one column is named `name`.
  std::optional<size_t> findColumn(const std::string& name) const;

 private:
  const std::vector<std::string>& names_;
  CsvErrors& errors_;
  std::multimap<std::string, size_t> columnIndices_;
};

// The parsing state of one column.
struct ColumnParser {
  std::string name;
  size_t columnIndex;
  bool isCategorical;
  // The column's format in the training file. It is null while the encoding is being fitted.
  const NumberFormat* trainingFileFormat = nullptr;
  bool isLabel = false;
  bool hasNumericCategories = false;  // If true, "NA" is a missing value and not a category.
  bool hasTooManyCategories = false;
  NumberParser numbers;
  Categories categories;
  FieldOccurrences missingFields;
};

// Stores one double per field: its value, its category index, or NaN if it is missing.
struct ParsedRows {
  std::vector<ColumnParser> parsers;  // The label, if any, comes last.
  Mapping values;                     // Pages that are never written use no physical memory.
  size_t rowCount = 0;
  size_t droppedRowCount = 0;

  std::span<double> row(size_t index) const {
    return values.as<double>().subspan(index * parsers.size(), parsers.size());
  }
};

// Parses the rows below the header, and adds their errors to `errors`. If no parser is a label,
// each empty or dropped row becomes a row of NaN, so that predictions align with the input rows.
ParsedRows parseRows(CsvReader& csv, std::vector<ColumnParser> parsers, MissingValuePolicy missing,
                     CsvErrors& errors);

// Adds an error if the last row is a totals row: it has a caption such as "Total", and one of its
// numeric fields equals the sum of the values above it. Call it after parseRows().
void checkForTotalsRow(const CsvReader& csv, const ParsedRows& parsed, CsvErrors& errors);

// Calls CsvReader::readRow(), and skips malformed rows. Those are counted in `malformedRows`, whose
// rawValue is the first error message.
bool readWellFormedRow(CsvReader& csv, FieldOccurrences& malformedRows);

}  // namespace lockstep
