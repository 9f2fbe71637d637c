#include "support/temporary_directory.h"

#include "base/machine.h"

namespace lockstep {

TemporaryDirectory::TemporaryDirectory()
    : path_(std::filesystem::temp_directory_path() / ("lockstep-test-" + generateRandomToken())) {
  makeDirectory(path_);
  std::filesystem::permissions(path_, std::filesystem::perms::owner_all);
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

Path TemporaryDirectory::write(std::string_view name, std::string_view content) const {
  Path file = path_ / name;
  OutputFile(file).write(content);
  return file;
}

}  // namespace lockstep
