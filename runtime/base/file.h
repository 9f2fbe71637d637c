#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "base/file_descriptor.h"
#include "base/memory.h"

// These functions report a failure as an InputError that names the file and the cause. Its status
// code is derived from errno.

namespace lockstep {

using Path = std::filesystem::path;

FileDescriptor openRegularFile(const Path& path);
Mapping mapFile(const Path& path);

// Maps a zero-filled, writable, unlinked file of `bytes` bytes on the file system of `directory`.
Mapping mapTemporaryFile(const Path& directory, size_t bytes);
// Reads a file or a pipe to its end. Throws if it has more than `maxBytes` bytes.
std::string readText(const Path& path, size_t maxBytes);

class OutputFile {
 public:
  enum class Mode : uint8_t {
    Truncate,         // Truncates an existing file.
    Append,           // Writes at the end of an existing file.
    TruncatePrivate,  // Truncates an existing file, or creates one with mode 0600.
    WriteInPlace      // Writes over an existing file without truncating it.
  };

  explicit OutputFile(Path path, Mode mode = Mode::Truncate);

  void write(ConstBytes bytes);
  void write(std::string_view text) { write(std::as_bytes(std::span(text))); }
  // Calls fsync, so that the data written so far survives a power loss.
  void sync();
  const FileDescriptor& descriptor() const { return file_; }

 private:
  Path path_;
  FileDescriptor file_;
};

// SurvivesCrash covers a crash of the process. SurvivesPowerLoss also calls fsync.
enum class Durability : uint8_t { SurvivesCrash, SurvivesPowerLoss };

// Replaces the file atomically, by writing a temporary file and renaming it.
void replaceFile(const Path& path, std::string_view text, Durability durability,
                 const std::string& temporarySuffix = "new");

// Renames a file or directory, and calls fsync on the destination's parent directory.
void moveFile(const Path& from, const Path& to);

void makeDirectory(const Path& path);

// Acquires an exclusive flock, which is held while the returned descriptor is open. Returns nullopt
// if the directory is already locked.
std::optional<FileDescriptor> tryLockDirectory(const Path& path);

// Resolves `relativePath` against the installation prefix, which is the parent of bin/ and lib/.
Path getInstalledPath(std::string_view relativePath);

}  // namespace lockstep
