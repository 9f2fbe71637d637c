#include "data/csv_rows.h"

#include <algorithm>
#include <ranges>

#include <fmt/format.h>

#include "base/error.h"
#include "formats/text.h"

namespace lockstep {
namespace {

constexpr size_t kMaxCategories = 10'000;
constexpr size_t kMaxReportedErrors = 50;
constexpr size_t kMaxMalformedRows = 1000;

bool isMissingField(const ColumnParser& parser, std::string_view rawValue) {
  const bool acceptsMarkers = !parser.isCategorical || parser.hasNumericCategories;
  return rawValue.empty() || (acceptsMarkers && isMissingValue(rawValue));
}

double parseCategory(ColumnParser& parser, std::string_view rawValue) {
  if (isMissingField(parser, rawValue)) return NAN;
  if (parser.hasTooManyCategories) return 0;
  const size_t index = parser.categories.getOrAddIndex(rawValue);
  parser.hasTooManyCategories = index >= kMaxCategories && parser.trainingFileFormat == nullptr;
  return static_cast<double>(index);
}

// Records the missing fields of the current row, and returns true if there are any.
bool recordMissingFields(const CsvReader& csv, std::span<ColumnParser> parsers) {
  bool hasMissingField = false;
  for (ColumnParser& parser : parsers) {
    if (!isMissingField(parser, csv.fields()[parser.columnIndex])) continue;
    parser.missingFields.add("", csv.row());
    hasMissingField = true;
  }
  return hasMissingField;
}

std::string describeOtherRows(const FieldOccurrences& fields) {
  if (fields.count == 1) return "";
  return fmt::format(" (and {} more {})", fields.count - 1, fields.count == 2 ? "row" : "rows");
}

std::string_view getInvalidFieldHint(const ColumnParser& parser) {
  const NumberParser& numbers = parser.numbers;
  const std::string& example = numbers.invalidFields().rawValue;
  if (!numbers.isMostlyInvalid())
    return "correct or clear the field, or delete a row that is not data";
  const auto isDateSeparator = [](char character) {
    return std::string_view("-/.").contains(character);
  };
  const bool startsWithDigit =
      example.find_first_of("0123456789") == (example.starts_with('-') ? 1 : 0);
  if (startsWithDigit && std::ranges::count_if(example.substr(1), isDateSeparator) == 2) {
    return "if the values are dates, write them as YYYY-MM-DD";
  }
  const bool isFitting = parser.trainingFileFormat == nullptr;
  if (!isFitting) return "the model was trained on numbers in this column; write plain numbers";
  if (parser.isLabel) return "write plain numbers or, to predict classes, set loss to crossEntropy";
  if (!startsWithDigit) {
    return numbers.hasUniqueInvalidFields()
               ? "most values are distinct, as IDs are, so list the column in data.columns.ignore"
               : "list the column in data.columns.categorical, or in data.columns.ignore";
  }
  return numbers.hasUniqueInvalidFields()
             ? "write quantities as plain numbers without a unit, or list a column of IDs in "
               "data.columns.ignore"
             : "write quantities as plain numbers without a unit, or list a column of codes in "
               "data.columns.categorical";
}

// Adds the errors about invalid and missing fields and about the number of categories.
void reportFieldErrors(const ColumnParser& parser, size_t rowCount, MissingValuePolicy missing,
                       bool isForTraining, CsvErrors& errors) {
  if (const FieldOccurrences& invalid = parser.numbers.invalidFields()) {
    errors.add(fmt::format("row {}, column '{}': '{:.60}' is not a number{}{}; {}", invalid.row,
                           parser.name, invalid.rawValue,
                           parseNumber(invalid.rawValue) ? " in the range of fp32" : "",
                           describeOtherRows(invalid), getInvalidFieldHint(parser)));
  }
  if (parser.hasTooManyCategories) {
    errors.add(
        fmt::format("column '{}' has more than {} distinct values; {}", parser.name, kMaxCategories,
                    parser.isLabel ? "to predict a number, set loss to mse"
                                   : "remove it from data.columns.categorical and, unless "
                                     "it holds numbers or dates, list it in data.columns.ignore"));
  }
  const FieldOccurrences& fields = parser.missingFields;
  if (!fields) return;
  if (fields.count == rowCount && parser.trainingFileFormat == nullptr &&
      (rowCount > 1 || missing == MissingValuePolicy::Mean)) {
    return errors.add(
        fmt::format("column '{}' is empty; {}", parser.name,
                    parser.isLabel ? "training needs labels" : "list it in data.columns.ignore"));
  }
  if (missing == MissingValuePolicy::Drop) return;
  if (missing == MissingValuePolicy::Mean && !parser.isLabel) return;
  errors.add(
      fmt::format("row {}, column '{}': the value is missing{}; fill it in, or {} "
                  "data.columns.missing set to {}",
                  fields.row, parser.name, describeOtherRows(fields),
                  isForTraining ? "train with" : "use a model that was trained with",
                  parser.isLabel ? "drop" : "mean or drop"));
}

// Returns false if a format is ambiguous or inconsistent, or a field is invalid.
bool resolveFormats(std::span<ColumnParser> parsers, char delimiter, CsvErrors& errors) {
  auto numeric = parsers | std::views::filter([](const ColumnParser& parser) {
                   return !parser.isCategorical && !parser.numbers.isMostlyInvalid();
                 });
  SeparatorEvidence file;
  for (const ColumnParser& parser : numeric) file.merge(parser.numbers.separators());
  bool isResolved = !file.isContradictory();
  if (!isResolved) {
    errors.add(
        fmt::format("{} implies a decimal point, and {} a decimal comma; use one decimal separator",
                    file.decimal[0].describe(), file.decimal[1].describe()));
  }
  for (ColumnParser& parser : numeric) {
    for (const std::string& error :
         parser.numbers.resolveFormat(file, delimiter, parser.trainingFileFormat)) {
      errors.add(fmt::format("column '{}': {}", parser.name, error));
      isResolved = false;
    }
  }
  return isResolved && std::ranges::none_of(parsers, [](const ColumnParser& parser) {
           return parser.numbers.invalidFields().count > 0;
         });
}

bool hasTotalsCaption(std::string_view rowText, char delimiter) {
  constexpr std::array<std::string_view, 6> kCaptions{"total", "totals", "grand total",
                                                      "sum",   "summe",  "gesamt"};
  return std::ranges::any_of(rowText | std::views::split(delimiter), [&](const auto& field) {
    std::string caption(field.begin(), field.end());
    std::erase_if(caption,
                  [](char character) { return std::string_view("\":\r\n").contains(character); });
    return std::ranges::contains(kCaptions, normalizeText(caption));
  });
}

// Calls `parseRow` with the values of each row that is not dropped.
void forEachRow(CsvReader& csv, ParsedRows& parsed, MissingValuePolicy missing,
                FieldOccurrences& malformedRows, const auto& parseRow) {
  csv.rewind();
  parsed.rowCount = parsed.droppedRowCount = 0;
  const bool hasLabel = parsed.parsers.back().isLabel;
  const size_t headerRow = csv.row();
  while (readWellFormedRow(csv, malformedRows)) {
    // Check for missing values before parsing any field, so that a dropped row adds no category.
    const bool isDropped =
        missing == MissingValuePolicy::Drop && recordMissingFields(csv, parsed.parsers);
    // For inference, fill empty and dropped rows with NaN, so that predictions align with the file.
    while (!hasLabel && headerRow + parsed.rowCount + (isDropped ? 0 : 1) < csv.row()) {
      std::ranges::fill(parsed.row(parsed.rowCount++), NAN);
    }
    if (isDropped) {
      ++parsed.droppedRowCount;
    } else {
      parseRow(parsed.row(parsed.rowCount++));
    }
  }
}

}  // namespace

void CsvErrors::add(std::string message) {
  // One message past the limit is kept, to show that there are more.
  if (messages_.size() <= kMaxReportedErrors && !std::ranges::contains(messages_, message)) {
    messages_.push_back(std::move(message));
  }
}

void CsvErrors::throwIfAny() const {
  if (messages_.empty()) return;
  if (messages_.size() == 1) throw InputError("{}", messages_.front());
  std::string list;
  for (size_t i = 0; i < std::min(messages_.size(), kMaxReportedErrors); ++i) {
    list += fmt::format(" [{}] {}.", i + 1, messages_[i]);
  }
  throw InputError("the file has {}{} errors:{}",
                   messages_.size() > kMaxReportedErrors ? "more than " : "",
                   std::min(messages_.size(), kMaxReportedErrors), list);
}

CsvHeader::CsvHeader(const std::vector<std::string>& names, CsvErrors& errors)
    : names_(names), errors_(errors) {
  for (size_t i = 0; i < names.size(); ++i) columnIndices_.emplace(normalizeText(names[i]), i);
}

std::vector<size_t> CsvHeader::findColumns(const std::string& name) const {
  const auto [first, last] = columnIndices_.equal_range(normalizeText(name));
  std::vector<size_t> equivalent;
  std::vector<size_t> equal;
  for (const auto& [key, index] : std::ranges::subrange(first, last)) {
    equivalent.push_back(index);
    if (toLowerAscii(names_[index]) == toLowerAscii(name)) equal.push_back(index);
  }
  if (equivalent.empty()) {
    std::string columnList;
    for (const std::string& columnName : names_ | std::views::take(30)) {
      columnList += fmt::format(" '{:.60}'", columnName);
    }
    errors_.add(fmt::format("the header has no column '{}'; the columns are{}", name, columnList));
  }
  // Names such as "m2" and "m²" are equivalent, but a header that has both means two columns.
  return equal.empty() ? equivalent : equal;
}

std::optional<size_t> CsvHeader::findColumn(const std::string& name) const {
  const std::vector<size_t> found = findColumns(name);
  if (found.size() > 1) {
    errors_.add(fmt::format("the header has {} columns named '{}'; rename all but one",
                            found.size(), name));
  }
  return found.size() == 1 ? std::optional(found.front()) : std::nullopt;
}

void checkForTotalsRow(const CsvReader& csv, const ParsedRows& parsed, CsvErrors& errors) {
  if (parsed.rowCount < 3 || !hasTotalsCaption(csv.rowText(), csv.delimiter())) return;
  for (const auto& [columnIndex, parser] : std::views::enumerate(parsed.parsers)) {
    if (parser.isCategorical) continue;
    double sum = 0;
    size_t nonzeroCount = 0;
    for (size_t row = 0; row + 1 < parsed.rowCount; ++row) {
      const double value = parsed.row(row)[columnIndex];
      if (std::isnan(value) || value == 0) continue;
      sum += value;
      ++nonzeroCount;
    }
    // In a sparse column, a single nonzero value often equals the last one by chance.
    if (nonzeroCount < 2) continue;
    // The tolerance allows for values that were rounded for display.
    if (std::abs(parsed.row(parsed.rowCount - 1)[columnIndex] - sum) < 1e-3 * std::abs(sum)) {
      return errors.add(fmt::format(
          "the last row is a totals row, with the sum of column '{}'; delete it", parser.name));
    }
  }
}

bool readWellFormedRow(CsvReader& csv, FieldOccurrences& malformedRows) {
  while (true) {
    try {
      return csv.readRow();
    } catch (const InputError& error) {
      malformedRows.add(error.what(), csv.row());
      if (malformedRows.count == kMaxMalformedRows) throw InputError("{}", malformedRows.rawValue);
    }
  }
}

ParsedRows parseRows(CsvReader& csv, std::vector<ColumnParser> parsers, MissingValuePolicy missing,
                     CsvErrors& errors) {
  csv.rewind();
  const size_t maxBytes = csv.getMaxRemainingRows() * parsers.size() * sizeof(double);
  ParsedRows parsed{std::move(parsers), Mapping::anonymous(maxBytes)};
  FieldOccurrences malformedRows;
  forEachRow(csv, parsed, missing, malformedRows, [&](std::span<double> values) {
    const std::span<const std::string_view> fields = csv.fields();
    const size_t row = csv.row();
    double* value = values.data();
    for (ColumnParser& parser : parsed.parsers) {
      const std::string_view rawValue = fields[parser.columnIndex];
      *value = parser.isCategorical ? parseCategory(parser, rawValue)
                                    : parser.numbers.parse(rawValue, row);
      if (std::isnan(*value++)) parser.missingFields.add("", row);
    }
  });

  if (malformedRows) errors.add(malformedRows.rawValue + describeOtherRows(malformedRows));
  const bool hasLabel = parsed.parsers.back().isLabel;
  for (const ColumnParser& parser : parsed.parsers) {
    reportFieldErrors(parser, parsed.rowCount + parsed.droppedRowCount, missing, hasLabel, errors);
  }
  if (parsed.rowCount == 0 && !malformedRows) {
    errors.add("the file has no complete row below the header");
  }
  const auto needsSecondPass = [](const ColumnParser& parser) {
    return parser.numbers.needsSecondPass();
  };
  if (resolveFormats(parsed.parsers, csv.delimiter(), errors) && !malformedRows &&
      std::ranges::any_of(parsed.parsers, needsSecondPass)) {
    forEachRow(csv, parsed, missing, malformedRows, [&](std::span<double> values) {
      for (auto&& [value, parser] : std::views::zip(values, parsed.parsers)) {
        if (!needsSecondPass(parser)) continue;
        value = parser.numbers.parseAgain(csv.fields()[parser.columnIndex], value);
      }
    });
  }
  return parsed;
}

}  // namespace lockstep
