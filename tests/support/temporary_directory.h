#pragma once

#include <string_view>

#include "base/file.h"

namespace lockstep {

// Creates an empty directory, and removes it recursively on destruction.
class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  const Path& path() const { return path_; }
  // Writes a file in the directory, and returns its path.
  Path write(std::string_view name, std::string_view content) const;

 private:
  Path path_;
};

}  // namespace lockstep
