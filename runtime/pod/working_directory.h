#pragma once

#include <ctime>
#include <optional>

#include "protocol/messages.h"

namespace lockstep {

// The working directory of spec.command. For a job on a Lockstep server, `lockstep download` cannot
// reach it, so the files that the command writes there are copied to the output directory.
class WorkingDirectory {
 public:
  // Changes to spec.workingDir. Throws InputError if that fails.
  explicit WorkingDirectory(const Assignment& assignment);

  // Copies the files and links that have changed since the command first started to workdir/ in the
  // output directory. If `hasSucceeded`, each top-level entry of workdir/ also gets a symbolic link
  // in the output directory, unless its name is taken. Throws InputError.
  void collectResults(bool hasSucceeded) const;

 private:
  void collectEntry(const Path& name, dev_t device) const;

  Path path_;
  Path outputDirectory_;
  // collectResults() copies the files whose ctime is at or after this time, and none if nullopt.
  std::optional<timespec> startTime_;
};

}  // namespace lockstep
