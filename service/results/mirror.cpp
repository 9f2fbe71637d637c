#include "results/mirror.h"

#include "protocol/file_names.h"

namespace lockstep {

FileOps planMirror(const Path& directory, const FileListing& pvcFiles, bool isFinal) {
  constexpr size_t kChunkBytes = size_t{1} << 20;
  const auto getSize = [](const FileListing& files, const char* name) {
    return files.contains(name) ? files.at(name) : 0;
  };
  const FileListing localFiles = listOutputFiles(directory);
  FileOps operations;
  for (const char* name : kLogFiles) {
    const uint64_t offset = getSize(pvcFiles, name);
    if (getSize(localFiles, name) <= offset) continue;
    const Mapping file = mapFile(directory / name);
    const std::string_view text(file.as<char>().data(), file.bytes().size());
    // A chunk ends at a line boundary, because file operations are sent as JSON and must be valid
    // UTF-8.
    const size_t end = std::min(text.find('\n', offset + kChunkBytes), text.rfind('\n')) + 1;
    if (end <= offset) continue;
    operations.push_back(
        {FileOp::Kind::WriteAt, name, std::string(text.substr(offset, end - offset)), offset});
  }
  for (const char* name : {kReportFile, kStatusFile}) {
    const bool isUnchanged = !isFinal && name == std::string_view(kReportFile) &&
                             getSize(localFiles, name) == getSize(pvcFiles, name);
    if (!localFiles.contains(name) || isUnchanged) continue;
    const Mapping file = mapFile(directory / name);
    operations.push_back(
        {FileOp::Kind::Replace, name, {file.as<char>().data(), file.bytes().size()}});
  }
  return operations;
}

}  // namespace lockstep
