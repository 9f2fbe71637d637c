#include "base/file.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "base/error.h"
#include "base/log.h"

namespace lockstep {
namespace {

ErrorCode classifyErrno(int errorNumber) {
  if (std::ranges::contains(std::array{ENOSPC, EDQUOT, EFBIG, ENOMEM, EMFILE, ENFILE},
                            errorNumber)) {
    return ErrorCode::ResourceExhausted;
  }
  if (std::ranges::contains(std::array{EIO, ESTALE, ETIMEDOUT, ENOTCONN, EAGAIN, EINTR, EBUSY},
                            errorNumber)) {
    return ErrorCode::Unavailable;
  }
  return ErrorCode::InvalidInput;
}

[[noreturn]] void throwFileError(const Path& path, std::string_view action,
                                 int errorNumber = errno) {
  throwInputError(classifyErrno(errorNumber),
                  fmt::format("cannot {} {}: {}", action, path.string(),
                              std::generic_category().message(errorNumber)));
}

FileDescriptor openFile(const Path& path, std::string_view action, int flags, mode_t mode = 0) {
  FileDescriptor file(open(path.c_str(), flags | O_CLOEXEC, mode));
  if (!file) throwFileError(path, action);
  return file;
}

int getOpenFlags(OutputFile::Mode mode) {
  if (mode == OutputFile::Mode::WriteInPlace) return 0;
  return mode == OutputFile::Mode::Append ? O_APPEND : O_TRUNC;
}

}  // namespace

FileDescriptor openRegularFile(const Path& path) {
  // Without O_NONBLOCK, opening a FIFO would block until it has a writer.
  FileDescriptor file = openFile(path, "read", O_RDONLY | O_NONBLOCK);
  if (!std::filesystem::is_regular_file(path)) {
    throw InputError("cannot read {}: it is not a regular file", path.string());
  }
  return file;
}

Mapping mapFile(const Path& path) {
  return Mapping::fromFile(openRegularFile(path), /*writable=*/false);
}

Mapping mapTemporaryFile(const Path& directory, size_t bytes) {
  std::string name = directory / ".spill-XXXXXX";
  const FileDescriptor file(mkostemp(name.data(), O_CLOEXEC));
  if (!file) throwFileError(directory, "write in");
  unlink(name.c_str());
  // Reserve the blocks now. Otherwise a full disk would raise SIGBUS on a later write to the
  // mapping.
  if (const int errorNumber = posix_fallocate(file.get(), 0, static_cast<off_t>(bytes));
      errorNumber != 0) {
    throwFileError(directory, "write in", errorNumber);
  }
  return Mapping::fromFile(file, /*writable=*/true);
}

std::string readText(const Path& path, size_t maxBytes) {
  const FileDescriptor file = openFile(path, "read", O_RDONLY);
  std::string text;
  std::array<char, 16384> buffer{};
  while (const ssize_t count = read(file.get(), buffer.data(), buffer.size())) {
    if (count < 0) throwFileError(path, "read");
    text.append(buffer.data(), static_cast<size_t>(count));
    if (text.size() > maxBytes) {
      throw InputError("{} is larger than the limit of {}", path.string(),
                       formatBytes(static_cast<double>(maxBytes)));
    }
  }
  return text;
}

OutputFile::OutputFile(Path path, Mode mode)
    : path_(std::move(path)),
      file_(openFile(path_, "write", O_WRONLY | O_CREAT | getOpenFlags(mode),
                     mode == Mode::TruncatePrivate ? 0600 : 0666)) {}

void OutputFile::write(ConstBytes bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(file_.get(), bytes.data(), bytes.size());
    if (count < 0) throwFileError(path_, "write");
    bytes = bytes.subspan(static_cast<size_t>(count));
  }
}

void OutputFile::sync() {
  if (fsync(file_.get()) < 0) throwFileError(path_, "write");
}

void replaceFile(const Path& path, std::string_view text, Durability durability,
                 const std::string& temporarySuffix) {
  const Path temporaryFile =
      path.parent_path() / ("." + path.filename().string() + "." + temporarySuffix);
  OutputFile file(temporaryFile);
  file.write(text);
  if (durability == Durability::SurvivesPowerLoss) {
    file.sync();
    moveFile(temporaryFile, path);
  } else if (rename(temporaryFile.c_str(), path.c_str()) < 0) {
    throwFileError(path, "replace");
  }
}

void moveFile(const Path& from, const Path& to) {
  if (rename(from.c_str(), to.c_str()) < 0) throwFileError(to, "create");
  const Path directory = std::filesystem::absolute(to).parent_path();
  if (fsync(openFile(directory, "open", O_RDONLY | O_DIRECTORY).get()) < 0)
    throwFileError(directory, "write");
}

void makeDirectory(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error) throwFileError(path, "create the directory", error.value());
}

std::optional<FileDescriptor> tryLockDirectory(const Path& path) {
  FileDescriptor directory = openFile(path, "open", O_RDONLY | O_DIRECTORY);
  if (flock(directory.get(), LOCK_EX | LOCK_NB) == 0) return directory;
  if (errno != EWOULDBLOCK) throwFileError(path, "lock");
  return std::nullopt;
}

Path getInstalledPath(std::string_view relativePath) {
  // This code is linked either into an executable in bin/, whose l_name is empty, or into a shared
  // library in lib/. In both cases the prefix is two levels above that file.
  static const Path root = [] {
    Dl_info unused{};
    link_map* linkMap = nullptr;
    dladdr1(reinterpret_cast<void*>(&makeDirectory), &unused, reinterpret_cast<void**>(&linkMap),
            RTLD_DL_LINKMAP);
    const char* name = *linkMap->l_name == '\0' ? "/proc/self/exe" : linkMap->l_name;
    return std::filesystem::canonical(name).parent_path().parent_path();
  }();
  return root / relativePath;
}

}  // namespace lockstep
