#include "data/formatted_date.h"

#include <algorithm>
#include <chrono>
#include <span>
#include <spanstream>

#include "formats/text.h"

namespace lockstep {
namespace {

// Parses all of `text` with the first of `formats` that matches.
template <typename Value>
std::optional<Value> parseWithFormats(std::string_view text,
                                      std::initializer_list<const char*> formats,
                                      std::chrono::minutes* utcOffset = nullptr) {
  // Constructing a stream takes longer than parsing a date.
  thread_local std::ispanstream stream{std::span<char>()};
  for (const char* format : formats) {
    stream.clear();
    stream.span(std::span<const char>(text));
    Value value{};
    std::chrono::from_stream(stream, format, value, static_cast<std::string*>(nullptr), utcOffset);
    if (!stream.fail() && stream.rdbuf()->in_avail() <= 0) return value;
  }
  return std::nullopt;
}

std::optional<double> parseDays(std::string_view text, std::initializer_list<const char*> formats) {
  const auto date = parseWithFormats<std::chrono::year_month_day>(text, formats);
  if (!date || !date->ok() || date->year() < std::chrono::year(1000)) return std::nullopt;
  return static_cast<double>(std::chrono::sys_days(*date).time_since_epoch().count());
}

// Returns the time of day in UTC, as a fraction of a day.
std::optional<double> parseTimeOfDay(std::string_view text) {
  if (text.ends_with('Z')) text.remove_suffix(1);
  if (text.ends_with(" UTC")) text.remove_suffix(4);
  std::chrono::minutes utcOffset{};
  const auto time = parseWithFormats<std::chrono::nanoseconds>(
      text, {"%T", "%R", "%T %Ez", "%R %Ez", "%T %z", "%I:%M:%S %p", "%I:%M %p"}, &utcOffset);
  if (!time) return std::nullopt;
  return std::chrono::duration<double, std::chrono::days::period>(*time - utcOffset).count();
}

std::optional<FormattedDate> parseCalendarDate(std::string_view text, DateOrder order) {
  if (const auto days = parseDays(text, {"%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%Y.%m.%d"})) {
    return FormattedDate{*days};
  }
  const std::optional<double> dayFirst = parseDays(text, {"%d/%m/%Y", "%d-%m-%Y"});
  const std::optional<double> monthFirst = parseDays(text, {"%m/%d/%Y", "%m-%d-%Y"});
  if (dayFirst && monthFirst) {
    return FormattedDate{.days = order == DateOrder::MonthFirst ? *monthFirst : *dayFirst,
                         .isAmbiguous = dayFirst != monthFirst};
  }
  if (dayFirst) return FormattedDate{*dayFirst, DateOrder::DayFirst};
  if (monthFirst) return FormattedDate{*monthFirst, DateOrder::MonthFirst};
  const auto days = parseDays(text, {"%d %b %Y", "%d-%b-%Y", "%b %d, %Y"});
  return days ? std::optional(FormattedDate{*days}) : std::nullopt;
}

}  // namespace

std::optional<FormattedDate> parseFormattedDate(std::string_view rawValue, DateOrder order) {
  constexpr size_t kMaxBytes = 64;
  const auto isDateSeparator = [](char character) {
    return std::string_view("-/. ").contains(character);
  };
  if (rawValue.size() > kMaxBytes || std::ranges::count_if(rawValue, isDateSeparator) < 2) {
    return std::nullopt;
  }
  const size_t colon = rawValue.find(':');
  if (colon == std::string_view::npos) return parseCalendarDate(rawValue, order);
  const size_t dateSize = rawValue.find_last_of("T ", colon);
  if (dateSize == std::string_view::npos) return std::nullopt;
  auto date = parseCalendarDate(trimSpaces(rawValue.substr(0, dateSize)), order);
  const std::optional<double> time = parseTimeOfDay(rawValue.substr(dateSize + 1));
  if (!date || !time) return std::nullopt;
  date->days += *time;
  return date;
}

}  // namespace lockstep
