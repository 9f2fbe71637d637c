#include "protocol/directory.h"

#include <unistd.h>

#include <algorithm>

#include "base/error.h"
#include "base/machine.h"
#include "protocol/file_names.h"
#include "protocol/messages.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

bool moveIfPresent(const Path& from, const Path& to) {
  if (!fs::exists(from)) return false;
  makeDirectory(to.parent_path());  // The user may have deleted the directory.
  try {
    moveFile(from, to);
  } catch (const InputError&) {
    if (fs::exists(from)) throw;
    return false;  // Another worker has already applied the same operation.
  }
  return true;
}

}  // namespace

bool isTemporaryPath(const Path& name) {
  const std::string first = *name.begin();
  return first == kStagingDirectory || std::ranges::any_of(kOutputEntries, [&](const char* entry) {
           return first.starts_with(fmt::format(".{}.", entry));
         });
}

FileListing listOutputFiles(const Path& directory) {
  FileListing files;
  // A failure to list must not look like an absence of checkpoints.
  const auto check = [&](const Path& name, std::error_code error) {
    using enum std::errc;
    constexpr std::array kAbsenceErrors{no_such_file_or_directory, not_a_directory, is_a_directory,
                                        not_supported};
    if (!error || std::ranges::contains(kAbsenceErrors, std::errc{error.value()})) return;
    throw Unavailable("cannot list {}: {}", (directory / name).string(), error.message());
  };
  const auto add = [&](const Path& name) {
    std::error_code error;
    const uintmax_t bytes = fs::file_size(directory / name, error);
    check(name, error);
    if (!error) files[name] = bytes;
  };
  for (const Path entry : kOutputEntries) {
    add(entry);
    std::error_code error;
    for (const auto& child : fs::directory_iterator(directory / entry, error)) {
      add(entry / child.path().filename());
    }
    check(entry, error);
  }
  return files;
}

FileListing listFilesRecursively(const Path& directory, std::vector<std::string>* links) {
  FileListing files;
  // recursive_directory_iterator would stop at a file that is deleted during the traversal.
  for (std::vector<Path> pending{""}; !pending.empty();) {
    const Path child = pending.back();
    pending.pop_back();
    std::error_code error;
    for (fs::directory_iterator entry(directory / child, error); entry != fs::directory_iterator();
         entry.increment(error)) {
      const Path name = child / entry->path().filename();
      if (isTemporaryPath(name)) continue;
      if (entry->is_symlink(error)) {
        if (links != nullptr) links->push_back(name);
        continue;
      }
      if (entry->is_directory(error)) pending.push_back(name);
      if (const uintmax_t bytes = entry->file_size(error); !error) files[name] = bytes;
    }
  }
  return files;
}

bool isCommandOutput(const Path& name) {
  constexpr std::array<std::string_view, 6> kServiceFiles{
      kJobMetadataFile, kStatusFile, kStepLogFile, kTimelineFile, kReportFile, kLogFile};
  const std::string& text = name.native();
  return name.has_filename() && name.is_relative() && name.lexically_normal().native() == text &&
         *name.begin() != ".." && name != "." && !isTemporaryPath(name) && !text.contains('\0') &&
         !std::ranges::contains(kServiceFiles, name.begin()->native()) &&
         !parseCheckpointName(name.filename());
}

PvcListing readPvcListing(const Path& directory) {
  PvcListing snapshot{listOutputFiles(directory)};
  if (snapshot.files.contains(kJobMetadataFile)) {
    snapshot.jobMetadata = readText(directory / kJobMetadataFile, kMaxJobMetadataBytes);
  }
  return snapshot;
}

bool applyFileOps(const Path& directory, const FileOps& fileOps) {
  using enum FileOp::Kind;
  for (const FileOp& fileOp : fileOps) {
    const Path file = directory / fileOp.name;
    std::error_code ignored;
    switch (fileOp.kind) {
      case Move:
        if (!moveIfPresent(file, directory / fileOp.text)) return false;
        break;
      case MoveIfAbsent:
        if (!fs::exists(directory / fileOp.text)) moveIfPresent(file, directory / fileOp.text);
        break;
      case Remove:
        fs::remove(file, ignored);
        break;
      case Replace:
        // Use a unique temporary name, because several workers may apply this operation at once.
        replaceFile(file, fileOp.text, Durability::SurvivesPowerLoss, generateRandomToken(8));
        break;
      case WriteAt: {
        OutputFile output(file, OutputFile::Mode::WriteInPlace);
        lseek(output.descriptor().get(), static_cast<off_t>(fileOp.offset), SEEK_SET);
        output.write(fileOp.text);
      }
    }
  }
  return true;
}

}  // namespace lockstep
