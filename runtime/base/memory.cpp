#include "base/memory.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.h"
#include "base/log.h"

namespace lockstep {

Mapping::Mapping(size_t size, int protection, int flags, int descriptor) {
  if (size == 0) return;
  void* address = mmap(nullptr, size, protection, flags, descriptor, 0);
  if (address == MAP_FAILED) {
    if (errno != ENOMEM) throwErrno("mmap");
    throw ResourceExhausted("out of memory: cannot allocate {}",
                            formatBytes(static_cast<double>(size)));
  }
  bytes_ = {static_cast<std::byte*>(address), size};
}

Mapping::~Mapping() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

Mapping Mapping::anonymous(size_t size) {
  Mapping mapping(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  madvise(mapping.bytes_.data(), size, MADV_HUGEPAGE);
  return mapping;
}

Mapping Mapping::fromFile(const FileDescriptor& file, bool writable) {
  struct stat status{};
  checkSyscall(fstat(file.get(), &status), "fstat");
  return {static_cast<size_t>(status.st_size), PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED,
          file.get()};
}

SharedMemory::SharedMemory(size_t size)
    : descriptor_(checkSyscall(memfd_create("lockstep", MFD_CLOEXEC), "memfd_create")) {
  checkSyscall(ftruncate(descriptor_.get(), static_cast<off_t>(size)), "ftruncate");
  mapping_ = Mapping::fromFile(descriptor_, /*writable=*/true);
}

}  // namespace lockstep
