#include "data/formatted_number.h"

#include <algorithm>
#include <array>

#include "data/csv_values.h"
#include "formats/text.h"

namespace lockstep {
namespace {

bool isDigit(char character) {
  return character >= '0' && character <= '9';
}

bool isPointOrComma(char character) {
  return character == '.' || character == ',';
}

// Replaces typographic spaces, minus signs and apostrophes with their ASCII forms. Unicode
// normalization is unsuitable, because it also turns a superscript into a digit.
std::string replaceTypographicCharacters(std::string_view rawValue) {
  constexpr std::array<std::pair<std::string_view, char>, 5> kReplacements{
      {{"\u00A0", ' '}, {"\u202F", ' '}, {"\u2009", ' '}, {"\u2212", '-'}, {"\u2019", '\''}}};
  std::string text(rawValue);
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; })) return text;
  for (const auto& [from, to] : kReplacements) {
    for (size_t offset = text.find(from); offset != std::string::npos; offset = text.find(from)) {
      text.replace(offset, from.size(), 1, to);
    }
  }
  return text;
}

// Accepts a currency code or symbol. A symbol may follow a country code, as in "US$" and "R$".
bool isCurrency(std::string_view unit) {
  constexpr std::array<std::string_view, 9> kCodes{"AUD", "CAD", "CHF", "CNY", "EUR",
                                                   "GBP", "INR", "JPY", "USD"};
  const size_t symbolOffset = unit.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ");
  return symbolOffset <= 2 ? isCurrencySymbol(unit.substr(symbolOffset))
                           : std::ranges::contains(kCodes, unit);
}

// Returns true if `separator` splits `integer` into groups of three digits. With a comma, the inner
// groups may have two, as in India.
bool hasValidGroups(std::string_view integer, char separator) {
  size_t end = integer.find(separator);
  if (end == 0 || end > 3 || integer.front() == '0') return false;
  while (end != integer.size()) {
    const size_t begin = end + 1;
    end = std::min(integer.find(separator, begin), integer.size());
    const bool isIndianGroup = end - begin == 2 && separator == ',' && end != integer.size();
    if (end - begin != 3 && !isIndianGroup) return false;
  }
  return true;
}

// Rewrites the unsigned number `digits` with a decimal point and no thousands separator, and sets
// the separators of `number`. Returns false if the thousands separators are misplaced.
bool removeSeparators(std::string& digits, char thousandsSeparator, FormattedNumber& number) {
  const auto lastSeparator = std::ranges::find_last_if(digits, isPointOrComma);
  size_t integerSize = lastSeparator.begin() - digits.begin();
  if (integerSize < digits.size()) {
    const char separator = digits[integerSize];
    const bool isAmbiguous = std::ranges::count_if(digits, isDigit) + 1 == std::ssize(digits) &&
                             isSeparatorAmbiguous(digits, integerSize);
    if (isAmbiguous) number.ambiguousSeparator = separator;
    if (isAmbiguous ? separator == thousandsSeparator : digits.find(separator) < integerSize) {
      integerSize = digits.size();
    } else {
      if (!isAmbiguous) number.decimalSeparator = separator;
      digits[integerSize] = '.';
    }
  }
  const std::string_view integer = std::string_view(digits).substr(0, integerSize);
  const auto* grouping = std::ranges::find_if_not(integer, isDigit);
  if (grouping == integer.end() || *grouping == 'e' || *grouping == 'E') return true;
  const char separator = *grouping;
  if (!std::string_view(".,' ").contains(separator) || !hasValidGroups(integer, separator)) {
    return false;
  }
  if (number.ambiguousSeparator == 0 && isPointOrComma(separator)) {
    number.thousandsSeparator = separator;
  }
  const auto removed =
      std::ranges::remove(digits.begin(), digits.begin() + std::ssize(integer), separator);
  digits.erase(removed.begin(), removed.end());
  return true;
}

// Removes a sign from either end of `prefix`, as in "-$" and "$-". Returns true for a minus sign.
bool removeSign(std::string_view& prefix) {
  for (const char sign : {'-', '+'}) {
    if (prefix.starts_with(sign)) {
      prefix.remove_prefix(1);
    } else if (prefix.ends_with(sign)) {
      prefix.remove_suffix(1);
    } else {
      continue;
    }
    return sign == '-';
  }
  return false;
}

}  // namespace

bool isSeparatorAmbiguous(std::string_view number, size_t offset) {
  const size_t first = number.starts_with('-') ? 1 : 0;
  return number.size() == offset + 4 && offset > first && offset <= first + 3 &&
         number[first] != '0' && std::ranges::all_of(number.substr(offset + 1), isDigit);
}

std::optional<FormattedNumber> parseFormattedNumber(std::string_view rawValue,
                                                    char thousandsSeparator) {
  constexpr size_t kMaxBytes = 400;
  if (rawValue.size() > kMaxBytes) return std::nullopt;
  const std::string replaced = replaceTypographicCharacters(rawValue);
  const std::string_view text = trimSpaces(replaced);
  const auto isNumeric = [](char character) {
    return isDigit(character) || isPointOrComma(character);
  };
  const auto* begin = std::ranges::find_if(text, isNumeric);
  if (begin == text.end()) return std::nullopt;
  const auto* end = std::ranges::find_last_if(text, isNumeric).begin() + 1;
  std::string_view prefix(text.begin(), begin);
  std::string_view suffix(end, text.end());

  // The accounting format writes a negative amount as "($5)" or "$(5)".
  const bool hasParentheses =
      suffix.ends_with(')') && (prefix.starts_with('(') || prefix.ends_with('('));
  if (hasParentheses) {
    suffix.remove_suffix(1);
    prefix = prefix.starts_with('(') ? prefix.substr(1) : prefix.substr(0, prefix.size() - 1);
  }
  const bool isNegative = hasParentheses || removeSign(prefix);
  prefix = trimSpaces(prefix);
  suffix = trimSpaces(suffix);
  if (!prefix.empty() && !suffix.empty()) return std::nullopt;
  FormattedNumber number{.unit = std::string(prefix.empty() ? suffix : prefix)};
  if (!number.unit.empty() && number.unit != "%" && !isCurrency(number.unit)) return std::nullopt;

  std::string digits(begin, end);
  // A bare integer in parentheses may be a footnote mark.
  if (hasParentheses && number.unit.empty() && std::ranges::all_of(digits, isDigit)) {
    return std::nullopt;
  }
  if (!removeSeparators(digits, thousandsSeparator, number)) return std::nullopt;
  // Scale a percentage with an exponent, because a division by 100 would round a second time.
  if (number.unit == "%") digits += "e-2";
  const std::optional<double> value = parsePlainNumber(digits);
  if (!value) return std::nullopt;
  number.value = isNegative ? -*value : *value;
  return number;
}

}  // namespace lockstep
