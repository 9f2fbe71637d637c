#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace lockstep {

std::vector<pid_t> listProcessIds();

// Reads /proc/PID/NAME. The result is empty if the process has exited or access is denied.
std::string readProcessFile(pid_t pid, const char* name);
// Like readProcessFile, but splits a file of NUL-terminated strings, such as `cmdline`.
std::vector<std::string> readProcessStrings(pid_t pid, const char* name);

}  // namespace lockstep
