#include "data/csv_values.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <ranges>

#include "formats/csv.h"
#include "formats/text.h"

namespace lockstep {
namespace {

std::string foldCase(std::string_view text, CaseFolding folding) {
  return folding == CaseFolding::Unicode ? normalizeText(text) : toLowerAscii(text);
}

// Numbers are compared as text, because 1.1 and 1.10, or 007 and 7, may be different codes.
std::string makeCategoryKey(std::string_view rawValue, CaseFolding folding) {
  std::string key = foldCase(rawValue, folding);
  if (!parseNumber(key)) return key;
  std::ranges::replace(key, ',', '.');
  return key.ends_with(".0") ? key.substr(0, key.size() - 2) : key;
}

}  // namespace

bool isMissingValue(std::string_view rawValue) {
  constexpr std::array<std::string_view, 8> kMissingValues{"",    "na",   "n/a",  "#n/a",
                                                           "nan", "-nan", "null", "?"};
  if (!rawValue.empty() && rawValue.back() >= '0' && rawValue.back() <= '9') return false;
  return std::ranges::contains(kMissingValues, normalizeText(rawValue));
}

std::optional<double> parsePlainNumber(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || !std::isfinite(value)) return std::nullopt;
  return value;
}

std::optional<double> parseNumber(std::string_view rawValue) {
  if (const std::optional<double> value = parsePlainNumber(rawValue)) return value;
  std::array<char, 64> copy{};
  if (rawValue.size() > copy.size()) return std::nullopt;
  return parsePlainNumber(
      {copy.data(), std::ranges::replace_copy(rawValue, copy.data(), ',', '.').out});
}

size_t Categories::getOrAddIndex(std::string_view rawValue) {
  if (const auto known = indexByRawValue_.find(rawValue); known != indexByRawValue_.end())
    return known->second;
  checkIsUtf8(rawValue);
  const auto [entry, isNew] =
      indexByKey_.try_emplace(makeCategoryKey(rawValue, CaseFolding::Ascii), rawValues_.size());
  if (isNew) rawValues_.emplace_back(rawValue);
  return indexByRawValue_[std::string(rawValue)] = entry->second;
}

std::vector<std::string> Categories::getSortedValues(CaseFolding folding) const {
  std::map<std::pair<double, std::string>, std::string> sorted;
  for (const std::string& rawValue : rawValues_) {
    const double number = parseNumber(foldCase(rawValue, folding)).value_or(INFINITY);
    sorted.try_emplace({number, makeCategoryKey(rawValue, folding)}, rawValue);
  }
  return sorted | std::views::values | std::ranges::to<std::vector>();
}

std::vector<size_t> Categories::mapIndices(const std::vector<std::string>& known) const {
  std::vector<size_t> indices(rawValues_.size(), kUnknown);
  for (const CaseFolding folding : {CaseFolding::Unicode, CaseFolding::Ascii}) {
    std::unordered_map<std::string, size_t> knownIndices;
    for (size_t i = 0; i < known.size(); ++i) {
      knownIndices.try_emplace(makeCategoryKey(known[i], folding), i);
    }
    for (size_t i = 0; i < indices.size(); ++i) {
      const auto found = knownIndices.find(makeCategoryKey(rawValues_[i], folding));
      if (found != knownIndices.end()) indices[i] = found->second;
    }
  }
  return indices;
}

}  // namespace lockstep
