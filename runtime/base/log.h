#pragma once

#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

namespace lockstep {

// Writes one line to stderr in a single call. Control characters are replaced with spaces.
void writeLogLine(std::string line);

template <typename... Args>
void logLine(fmt::format_string<Args...> format, Args&&... args) {
  writeLogLine(fmt::format(format, std::forward<Args>(args)...));
}

bool isLogTerminal();

// Draws a progress line on the terminal. The next log line or progress line overwrites it.
void drawProgressLine(std::string_view line);

// Formats a size in decimal units, such as "23.3 MB".
std::string formatBytes(double bytes);

// Formats a time as RFC 3339 in UTC, such as "2027-01-05T18:01:52Z".
std::string formatTime(double unixTime);

// Formats a duration, such as "4.2 s", "3 min 07 s" or "2 h 05 min".
std::string formatSeconds(double seconds);

}  // namespace lockstep
