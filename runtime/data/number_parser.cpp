#include "data/number_parser.h"

#include <algorithm>

#include <fmt/format.h>

#include "data/csv_values.h"
#include "data/formatted_number.h"
#include "formats/csv.h"
#include "formats/text.h"

namespace lockstep {
namespace {

constexpr size_t kMaxHashedFieldCount = 20'000;

size_t getSeparatorIndex(char separator) {
  return separator == '.' ? 0 : 1;
}

// A spreadsheet writes booleans in its user's language.
std::optional<double> parseBoolean(std::string_view rawValue) {
  constexpr std::array<std::string_view, 5> kTrue{"true", "yes", "wahr", "vrai", "verdadero"};
  constexpr std::array<std::string_view, 5> kFalse{"false", "no", "falsch", "faux", "falso"};
  const std::string text = normalizeText(rawValue);
  if (std::ranges::contains(kTrue, text)) return 1;
  if (std::ranges::contains(kFalse, text)) return 0;
  return std::nullopt;
}

bool isCurrencyUnit(std::string_view unit) {
  return !unit.empty() && unit != "%" && unit != NumberFormat::kDateUnit;
}

std::string describeUnit(std::string_view unit) {
  if (unit.empty()) return "plain numbers";
  if (unit == "%") return "percentages, such as 12%";
  if (unit == NumberFormat::kDateUnit) return "dates, such as 2024-01-31";
  return fmt::format("amounts in {}", unit);
}

}  // namespace

void FieldOccurrences::setFirst(std::string_view value, size_t rowNumber) {
  checkIsUtf8(value);
  rawValue = value;
  row = rowNumber;
}

std::string FieldOccurrences::describe() const {
  return fmt::format("'{:.60}' in row {}", rawValue, row);
}

void SeparatorEvidence::merge(const SeparatorEvidence& other) {
  for (size_t i = 0; i < decimal.size(); ++i) {
    if (!decimal[i]) decimal[i] = other.decimal[i];
  }
  if (thousandsSeparator == 0) thousandsSeparator = other.thousandsSeparator;
}

void NumberParser::recordPoint(std::string_view rawValue, size_t row) {
  // A call to memchr would take longer than this loop, because the fields are short.
  size_t offset = 0;
  while (offset < rawValue.size() && rawValue[offset] != '.') ++offset;
  if (offset == rawValue.size()) {
    hasValueWithoutSeparator_ = true;
  } else if (isSeparatorAmbiguous(rawValue, offset)) {
    ambiguousSeparators_[0].add(rawValue, row);
  } else {
    separators_.decimal[0].add(rawValue, row);
  }
}

void NumberParser::recordUnit(std::string_view unit, std::string_view rawValue, size_t row) {
  if (!firstUnitFields_) format_.unit = unit;
  (unit == format_.unit ? firstUnitFields_ : otherUnitFields_).add(rawValue, row);
}

double NumberParser::parseFormatted(std::string_view rawValue, size_t row) {
  if (const auto number = parseFormattedNumber(rawValue, /*thousandsSeparator=*/0);
      number && fitsFloat(number->value)) {
    if (number->ambiguousSeparator != 0) {
      ambiguousSeparators_[getSeparatorIndex(number->ambiguousSeparator)].add(rawValue, row);
    } else if (number->thousandsSeparator != 0) {
      separators_.thousandsSeparator = number->thousandsSeparator;
      separators_.decimal[1 - getSeparatorIndex(number->thousandsSeparator)].add(rawValue, row);
    } else if (number->decimalSeparator != 0) {
      separators_.decimal[getSeparatorIndex(number->decimalSeparator)].add(rawValue, row);
    } else {
      hasValueWithoutSeparator_ = true;
    }
    number->unit.empty() ? recordUnitless(number->value, rawValue, row)
                         : recordUnit(number->unit, rawValue, row);
    return number->value;
  }
  if (isMissingValue(rawValue)) return NAN;
  if (const std::optional<double> value = parseBoolean(rawValue)) {
    booleans_.add(rawValue, row);
    return *value;
  }
  if (const auto date = parseFormattedDate(rawValue, DateOrder::Unknown)) {
    recordUnit(NumberFormat::kDateUnit, rawValue, row);
    if (date->isAmbiguous) ambiguousDates_.add(rawValue, row);
    if (date->requiredOrder == DateOrder::DayFirst) dayFirstDates_.add(rawValue, row);
    if (date->requiredOrder == DateOrder::MonthFirst) monthFirstDates_.add(rawValue, row);
    return date->days;
  }
  invalid_.add(rawValue, row);
  if (invalid_.count <= kMaxHashedFieldCount) {
    invalidHashes_.insert(std::hash<std::string_view>()(rawValue));
  }
  return 0;
}

double NumberParser::parseAgain(std::string_view rawValue, double firstPassValue) const {
  if (std::isnan(firstPassValue)) return firstPassValue;
  if (format_.unit == NumberFormat::kDateUnit) {
    return parseFormattedDate(rawValue, format_.dateOrder)->days;
  }
  const auto number = parseFormattedNumber(rawValue, format_.thousandsSeparator[0]);
  return number ? number->value : firstPassValue;
}

bool NumberParser::isMostlyInvalid() const {
  // Booleans do not count, because a column of "yes", "no" and "maybe" is text.
  size_t validCount = firstUnitFields_.count + otherUnitFields_.count;
  for (const FieldOccurrences& fields : unitless_) validCount += fields.count;
  return invalid_ && invalid_.count >= validCount;
}

bool NumberParser::hasUniqueInvalidFields() const {
  constexpr size_t kMinDistinctCount = 10;
  return invalidHashes_.size() >= kMinDistinctCount &&
         2 * invalidHashes_.size() > std::min(invalid_.count, kMaxHashedFieldCount);
}

// A semicolon delimiter suggests decimal commas, and any other delimiter suggests decimal points.
// A point is rarely a thousands separator in a comma-delimited file. In other files it may be one,
// so a column that mixes values such as 999 and 1.000 is ambiguous there.
NumberParser::SeparatorRole NumberParser::resolveSeparator(char separator,
                                                           const SeparatorEvidence& file,
                                                           char delimiter,
                                                           bool isThousandsInTraining) const {
  using enum SeparatorRole;
  const size_t index = getSeparatorIndex(separator);
  const bool isUsualDecimal = separator == (delimiter == ';' ? ',' : '.');
  const bool isStandardCsv = delimiter == ',' && separator == '.';
  if (separators_.decimal[index]) return Decimal;
  if (file.thousandsSeparator != 0) {
    return separator == file.thousandsSeparator ? Thousands : Decimal;
  }
  if (file.decimal[1 - index]) {
    return !isUsualDecimal || isThousandsInTraining ? Thousands : Ambiguous;
  }
  if (file.decimal[index]) return isStandardCsv || !hasValueWithoutSeparator_ ? Decimal : Ambiguous;
  if (isThousandsInTraining && !isStandardCsv) return Thousands;
  // An amount of money rarely has three decimals.
  if (isCurrencyUnit(format_.unit)) return isUsualDecimal ? Ambiguous : Thousands;
  return isStandardCsv || (isUsualDecimal && !hasValueWithoutSeparator_) ? Decimal : Ambiguous;
}

std::optional<std::string> NumberParser::resolveDateOrder(const NumberFormat* trained) {
  if (dayFirstDates_ && monthFirstDates_) {
    return fmt::format(
        "{} has the day first, but {} has the month first; write dates as YYYY-MM-DD",
        dayFirstDates_.describe(), monthFirstDates_.describe());
  }
  if (trained != nullptr) format_.dateOrder = trained->dateOrder;
  if (dayFirstDates_) format_.dateOrder = DateOrder::DayFirst;
  if (monthFirstDates_) format_.dateOrder = DateOrder::MonthFirst;
  if (!ambiguousDates_ || format_.dateOrder != DateOrder::Unknown) return std::nullopt;
  return fmt::format("{} may have the day or the month first; write dates as YYYY-MM-DD",
                     ambiguousDates_.describe());
}

// Returns fields without a unit whose meaning is unclear in a column of `unit`, or null.
const FieldOccurrences* NumberParser::findUnitlessConflict(std::string_view unit) const {
  const auto& [zeros, ones, others] = unitless_;
  if (unit.empty()) return nullptr;
  if (booleans_) return &booleans_;
  if (isCurrencyUnit(unit)) return nullptr;
  if (others) return &others;
  if (ones) return &ones;
  return zeros && unit == NumberFormat::kDateUnit ? &zeros : nullptr;
}

std::optional<std::string> NumberParser::findUnitError(const NumberFormat* trained) const {
  const auto describeMix = [](const FieldOccurrences& first, const FieldOccurrences& second) {
    return fmt::format("{} and {} have different units or types; write all values in the same way",
                       first.describe(), second.describe());
  };
  if (otherUnitFields_) return describeMix(firstUnitFields_, otherUnitFields_);
  if (const FieldOccurrences* other = findUnitlessConflict(format_.unit)) {
    return describeMix(firstUnitFields_, *other);
  }
  if (booleans_ && unitless_.back()) return describeMix(booleans_, unitless_.back());
  if (trained == nullptr || trained->unit == format_.unit) return std::nullopt;
  if (trained->unit.empty() && isCurrencyUnit(format_.unit)) return std::nullopt;
  const FieldOccurrences* mismatch =
      firstUnitFields_ ? &firstUnitFields_ : findUnitlessConflict(trained->unit);
  if (mismatch == nullptr) return std::nullopt;
  return fmt::format(
      "the model was trained on {}, but this file has {}; write the values as in the training file",
      describeUnit(trained->unit), mismatch->describe());
}

std::vector<std::string> NumberParser::resolveFormat(const SeparatorEvidence& file, char delimiter,
                                                     const NumberFormat* trained) {
  std::vector<std::string> errors;
  if (auto error = findUnitError(trained)) errors.push_back(std::move(*error));
  if (auto error = resolveDateOrder(trained)) errors.push_back(std::move(*error));
  if (file.isContradictory()) return errors;
  if (separators_.thousandsSeparator != 0)
    format_.thousandsSeparator = separators_.thousandsSeparator;
  for (const char separator : {'.', ','}) {
    const FieldOccurrences& fields = ambiguousSeparators_[getSeparatorIndex(separator)];
    if (!fields) continue;
    const SeparatorRole role =
        resolveSeparator(separator, file, delimiter,
                         trained != nullptr && trained->thousandsSeparator.starts_with(separator));
    if (role == SeparatorRole::Thousands) format_.thousandsSeparator = separator;
    if (role != SeparatorRole::Ambiguous) continue;
    errors.push_back(fmt::format(
        "in row {}, the separator in {} may be a decimal or a thousands separator; use commas as "
        "delimiters, decimal points, and no thousands separator",
        fields.row, fields.rawValue));
  }
  return errors;
}

bool NumberParser::needsSecondPass() const {
  const std::string& separator = format_.thousandsSeparator;
  return (!separator.empty() && ambiguousSeparators_[getSeparatorIndex(separator.front())]) ||
         (ambiguousDates_ && format_.dateOrder == DateOrder::MonthFirst);
}

}  // namespace lockstep
