// An LD_PRELOAD library that injects disk faults. It counts the writes, syncs, renames and links of
// files whose paths match FAULTY_PATHS. FAULTY_STATE names the file with the FaultState that all
// processes share.

#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <format>

namespace {

struct FaultState {
  std::atomic<int64_t> count;
  int64_t faultCallIndex;  // The 1-based index of the call that fails, or 0 for none.
  int64_t usesSigkill;  // Nonzero: that call raises SIGKILL. Zero: it and later calls get ENOSPC.
};

// Counts the call, and returns whether it must fail with ENOSPC.
bool injectFault(const char* path) {
  static auto* const state =
      static_cast<FaultState*>(mmap(nullptr, sizeof(FaultState), PROT_READ | PROT_WRITE, MAP_SHARED,
                                    open(std::getenv("FAULTY_STATE"), O_RDWR | O_CLOEXEC), 0));
  if (fnmatch(std::getenv("FAULTY_PATHS"), path, FNM_EXTMATCH) != 0) return false;
  const int64_t count = ++state->count;
  if (state->usesSigkill != 0 && count == state->faultCallIndex) raise(SIGKILL);
  return state->usesSigkill == 0 && state->faultCallIndex > 0 && count >= state->faultCallIndex;
}

bool injectFault(int descriptor) {
  std::array<char, 4096> path{};
  const std::string link = std::format("/proc/self/fd/{}", descriptor);
  return readlink(link.c_str(), path.data(), path.size() - 1) > 0 && injectFault(path.data());
}

template <typename Function, typename File, typename... Arguments>
auto callOrFail(const char* name, File file, Arguments... arguments) {
  const auto real = reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
  if (!injectFault(file)) return real(file, arguments...);
  errno = ENOSPC;
  return static_cast<decltype(real(file, arguments...))>(-1);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

ssize_t write(int file, const void* data, size_t size) {
  return callOrFail<decltype(write)>("write", file, data, size);
}

ssize_t pwrite64(int file, const void* data, size_t size, off64_t offset) {
  return callOrFail<decltype(pwrite64)>("pwrite64", file, data, size, offset);
}

int fsync(int file) {
  return callOrFail<decltype(fsync)>("fsync", file);
}

int fdatasync(int file) {
  return callOrFail<decltype(fdatasync)>("fdatasync", file);
}

int rename(const char* from, const char* to) noexcept {
  return callOrFail<decltype(rename)>("rename", from, to);
}

int link(const char* from, const char* to) noexcept {
  return callOrFail<decltype(link)>("link", from, to);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
