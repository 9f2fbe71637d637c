#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/file.h"

namespace lockstep {

// An append-only file of lines. A partial last line, left by a crash or a full disk, is truncated.
class LineLog {
 public:
  explicit LineLog(Path path);

  void append(std::string_view lines);
  // Flushes the file to disk. It may be called while another thread appends.
  void sync() { file_.sync(); }
  // Calls `accept` on each line, from the last to the first, until it returns true.
  void searchBackwards(const std::function<bool(const std::string&)>& accept) const;

 private:
  Path path_;
  OutputFile file_;
};

// Returns groups of up to `runLength` consecutive lines from `positionCount` evenly spaced offsets,
// and the last line. The cost does not depend on the file size. No line is returned twice. All
// lines are returned if consecutive offsets are at most `runLength` lines apart.
std::vector<std::vector<std::string>> sampleLines(const Path& path, size_t positionCount,
                                                  size_t runLength);

}  // namespace lockstep
