#include "pod/process_monitor.h"

#include <unistd.h>

#include <sstream>

#include "base/proc_fs.h"
#include "spec/launcher_call.h"

namespace lockstep {

std::vector<std::vector<std::string>> ProcessMonitor::sample(TimePoint now) {
  std::multimap<pid_t, std::pair<pid_t, Descendant>> byParent;
  for (const pid_t pid : listProcessIds()) {
    // The name is in parentheses, and may itself contain spaces and parentheses.
    const std::string stat = readProcessFile(pid, "stat");
    const size_t nameBegin = stat.find('(') + 1;
    const size_t nameEnd = stat.rfind(')');
    if (nameEnd == std::string::npos) continue;
    std::istringstream fields(stat.substr(nameEnd + 1));
    char state = 0;
    pid_t parent = 0;
    fields >> state >> parent;
    std::string skipped;
    for (int field = 5; field < 14; ++field) fields >> skipped;
    uint64_t userTicks = 0;
    uint64_t systemTicks = 0;
    fields >> userTicks >> systemTicks;
    byParent.insert({parent,
                     {pid,
                      {.name = stat.substr(nameBegin, nameEnd - nameBegin),
                       .cpuTicks = userTicks + systemTicks,
                       .sampledAt = now,
                       .isStopped = state == 'T'}}});
  }

  std::map<pid_t, Descendant> current;
  std::vector<std::vector<std::string>> startedPrograms;
  for (std::vector<pid_t> parents{getpid()}; !parents.empty();) {
    auto node = byParent.extract(parents.back());
    if (node.empty()) {
      parents.pop_back();
      continue;
    }
    auto& [pid, process] = node.mapped();
    parents.push_back(pid);
    const auto previous = descendants_.find(pid);
    if (previous == descendants_.end() || previous->second.name != process.name) {
      std::vector<std::string> words = readProcessStrings(pid, "environ");
      std::erase_if(words, [](const auto& word) { return !word.starts_with(kTorchrunEnvPrefix); });
      words.append_range(readProcessStrings(pid, "cmdline"));
      startedPrograms.push_back(std::move(words));
    } else if (process.isStopped && previous->second.isStopped &&
               process.cpuTicks == previous->second.cpuTicks) {
      process.stoppedFor = previous->second.stoppedFor + (now - previous->second.sampledAt);
    }
    current[pid] = std::move(process);
  }
  descendants_ = std::move(current);
  return startedPrograms;
}

}  // namespace lockstep
