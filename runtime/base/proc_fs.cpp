#include "base/proc_fs.h"

#include <fstream>
#include <ranges>
#include <sstream>

#include <fmt/core.h>

#include "base/file.h"

namespace lockstep {

std::vector<pid_t> listProcessIds() {
  std::vector<pid_t> pids;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): it returns 0 for a non-PID.
    if (const pid_t pid = std::atoi(entry.path().filename().c_str()); pid > 0) pids.push_back(pid);
  }
  return pids;
}

std::string readProcessFile(pid_t pid, const char* name) {
  std::ostringstream content;
  content << std::ifstream(fmt::format("/proc/{}/{}", pid, name)).rdbuf();
  return std::move(content).str();
}

std::vector<std::string> readProcessStrings(pid_t pid, const char* name) {
  std::string content = readProcessFile(pid, name);
  if (content.ends_with('\0')) content.pop_back();
  return content | std::views::split('\0') | std::ranges::to<std::vector<std::string>>();
}

}  // namespace lockstep
