#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"

namespace lockstep {

// Reads UTF-8 CSV as spreadsheets export it: delimited by commas, semicolons, tabs or pipes, with
// any line endings, and with optional title rows above the header. Its InputError messages omit the
// file name, which the caller adds.
class CsvReader {
 public:
  // The header is the first row that has at least `minColumnCount` non-empty fields, one of which
  // equals `column` after normalizeText().
  CsvReader(Mapping file, std::string_view column, size_t minColumnCount);

  const std::vector<std::string>& header() const { return header_; }
  char delimiter() const { return delimiter_; }

  // Advances to the next non-empty row. Returns false at the end of the file. After it throws for
  // a malformed row, the next call continues with the following row.
  bool readRow();
  // Makes the next readRow() start at the first row below the header.
  void rewind();
  // Returns the unparsed text of the last row that readRow() has accepted.
  std::string_view rowText() const { return rowText_; }
  // Returns one unquoted, trimmed field per column. The views are valid until readRow().
  std::span<const std::string_view> fields() const { return fields_; }
  // Returns an upper bound on the number of remaining rows, including empty ones.
  size_t getMaxRemainingRows() const;
  // Returns the 1-based row number, as a spreadsheet shows it.
  size_t row() const { return row_; }

 private:
  bool findHeader(std::string_view column, size_t minColumnCount, size_t maxRowCount);
  void splitRow();
  std::string_view readQuoted();

  Mapping file_;
  std::string_view body_;  // The text below the header.
  std::string_view remaining_;
  std::string_view rowText_;
  size_t headerRow_ = 0;
  char delimiter_ = ',';
  size_t row_ = 0;
  bool hasOpenQuote_ = false;
  std::vector<std::string> header_;
  std::vector<std::string_view> fields_;
  std::deque<std::string> unescaped_;
};

// Throws InputError if `text` is not valid UTF-8.
void checkIsUtf8(std::string_view text);

// Quotes `text` as a CSV field, and escapes it so that a spreadsheet does not run it as a formula.
std::string escapeCsvField(std::string_view text);

}  // namespace lockstep
