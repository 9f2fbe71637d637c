#include "formats/csv.h"

#include <algorithm>

#include <fmt/format.h>

#include "base/error.h"
#include "formats/text.h"

namespace lockstep {
namespace {

constexpr std::string_view kDelimiters = ",;\t|";
constexpr size_t kMaxRowsAboveHeader = 100;
constexpr size_t kMaxColumns = 1'000'000;
constexpr std::string_view kNotUtf8Message =
    "the file is not valid UTF-8; save it as \"CSV UTF-8\"";

[[gnu::always_inline]] inline std::string_view trimBlanks(std::string_view field) {
  const auto isBlank = [](char character) { return character == ' ' || character == '\t'; };
  while (!field.empty() && isBlank(field.front())) field.remove_prefix(1);
  while (!field.empty() && isBlank(field.back())) field.remove_suffix(1);
  return field;
}

size_t countNonEmpty(std::span<const std::string_view> fields) {
  return fields.size() - std::ranges::count_if(fields, &std::string_view::empty);
}

}  // namespace

CsvReader::CsvReader(Mapping file, std::string_view column, size_t minColumnCount)
    : file_(std::move(file)) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  std::string_view text(file_.as<char>().data(), file_.bytes().size());
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  const std::string_view start = text.substr(0, 4096);
  if (text.empty()) throw InputError("the file is empty");
  if (start.contains('\0')) {
    throw InputError(
        "the file contains NUL bytes, as UTF-16 and binary files do; save it as \"CSV UTF-8\"");
  }

  // Choose the delimiter that finds `column` in the earliest row, because a data field in a later
  // row may also equal the name.
  size_t maxRowCount = kMaxRowsAboveHeader + 1;
  std::optional<char> best;
  for (const char delimiter : kDelimiters) {
    delimiter_ = delimiter;
    remaining_ = text;
    if (!findHeader(column, minColumnCount, maxRowCount)) continue;
    maxRowCount = row_ - 1;
    best = delimiter;
  }
  if (!best) {
    const std::string_view line = start.substr(0, start.find_first_of("\r\n"));
    checkIsUtf8(line);
    throw InputError("the header has no column '{}'; the first line is: {:.200}", column, line);
  }
  delimiter_ = *best;
  remaining_ = text;
  findHeader(column, minColumnCount, maxRowCount + 1);
  header_.assign(fields_.begin(), fields_.end());
  while (!header_.empty() && header_.back().empty()) header_.pop_back();
  for (const std::string& name : header_) checkIsUtf8(name);
  body_ = remaining_;
  headerRow_ = row_;
}

void CsvReader::rewind() {
  remaining_ = body_;
  row_ = headerRow_;
}

bool CsvReader::findHeader(std::string_view column, size_t minColumnCount, size_t maxRowCount) {
  const std::string expectedName = normalizeText(trimBlanks(column));
  for (row_ = 0; row_ < maxRowCount && !remaining_.empty();) {
    splitRow();
    if (countNonEmpty(fields_) >= minColumnCount &&
        std::ranges::contains(fields_, expectedName, normalizeText)) {
      return true;
    }
  }
  return false;
}

bool CsvReader::readRow() {
  const char* begin = nullptr;
  do {
    if (remaining_.empty()) return false;
    begin = remaining_.begin();
    splitRow();
    if (hasOpenQuote_) throw InputError("row {}: a quoted field is not terminated", row_);
  } while (std::ranges::all_of(fields_, &std::string_view::empty));
  while (fields_.size() > header_.size() && fields_.back().empty()) fields_.pop_back();
  if (fields_.size() != header_.size()) {
    throw InputError(
        "row {} has {} fields, but the header has {}; {}", row_, fields_.size(), header_.size(),
        fields_.size() > header_.size() ? "put a value that contains the delimiter in double quotes"
                                        : "complete the row, or delete it if it is not data");
  }
  rowText_ = {begin, remaining_.begin()};
  return true;
}

size_t CsvReader::getMaxRemainingRows() const {
  size_t rows = 1;
  for (const char ending : {'\n', '\r'}) {
    for (size_t cursor = remaining_.find(ending); cursor != std::string_view::npos;
         cursor = remaining_.find(ending, cursor + 1))
      ++rows;
  }
  return rows;
}

void CsvReader::splitRow() {
  ++row_;
  fields_.clear();
  unescaped_.clear();
  hasOpenQuote_ = false;
  // Copy the members to local variables, so that they stay in registers.
  const char delimiter = delimiter_;
  const char* cursor = remaining_.begin();
  const char* const end = remaining_.end();
  const auto readUnquoted = [&] {
    const char* const first = cursor;
    while (cursor != end && *cursor != delimiter && *cursor != '\n' && *cursor != '\r') ++cursor;
    return trimBlanks({first, cursor});
  };
  for (;; ++cursor) {
    if (fields_.size() == kMaxColumns) {
      remaining_ = {end, end};
      throw InputError("row {} has more than {} fields", row_, kMaxColumns);
    }
    while (cursor != end && *cursor == ' ') ++cursor;
    if (cursor != end && *cursor == '"') {
      remaining_ = {cursor, end};
      const std::string_view quoted = readQuoted();
      cursor = remaining_.begin();
      const std::string_view suffix = readUnquoted();
      // Text after the closing quote of a multi-line field indicates an unterminated quote that was
      // matched with a quote in a later row.
      if (!suffix.empty() && quoted.find_first_of("\r\n") != std::string_view::npos) {
        hasOpenQuote_ = true;
        cursor = end;
      }
      fields_.push_back(suffix.empty()
                            ? trimBlanks(quoted)
                            : unescaped_.emplace_back(fmt::format("\"{}\"{}", quoted, suffix)));
    } else {
      const std::string_view field = readUnquoted();
      fields_.emplace_back(field.data(), field.size());
    }
    if (cursor == end || *cursor != delimiter) break;
  }
  remaining_ = {cursor, end};
  remaining_.remove_prefix(remaining_.starts_with("\r\n") ? 2
                                                          : std::min<size_t>(remaining_.size(), 1));
}

// Inside a quoted field, "" is an escaped quote.
std::string_view CsvReader::readQuoted() {
  std::string* unescaped = nullptr;
  while (true) {
    const size_t quote = remaining_.find('"', 1);
    hasOpenQuote_ = quote == std::string_view::npos;
    if (hasOpenQuote_) return std::exchange(remaining_, {remaining_.end(), 0});
    const std::string_view part = remaining_.substr(1, quote - 1);
    remaining_.remove_prefix(quote + 1);
    if (!remaining_.starts_with('"')) return unescaped == nullptr ? part : unescaped->append(part);
    if (unescaped == nullptr) unescaped = &unescaped_.emplace_back();
    unescaped->append(part).push_back('"');
  }
}

void checkIsUtf8(std::string_view text) {
  if (!isValidUtf8(text)) throw InputError("{}", kNotUtf8Message);
}

std::string escapeCsvField(std::string_view text) {
  const bool isSignedNumber = text.find_first_of("+-") == 0 &&
                              text.find_first_not_of("0123456789.", 1) == std::string_view::npos;
  const bool looksLikeFormula = text.find_first_of("=+-@\t\r") == 0 && !isSignedNumber;
  std::string field = looksLikeFormula ? "'" : "";
  for (const char character : text) field.append(character == '"' ? 2 : 1, character);
  return field.find_first_of(",;\t\"\r\n") == std::string::npos ? field : '"' + field + '"';
}

}  // namespace lockstep
