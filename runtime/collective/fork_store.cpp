#include "collective/fork_store.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <thread>

#include "base/error.h"

namespace lockstep {

// The store is an in-memory file, to which each entry is appended in one write.
ForkStore::ForkStore() : file_(checkSyscall(memfd_create("store", MFD_CLOEXEC), "memfd_create")) {
  checkSyscall(fcntl(file_.get(), F_SETFL, O_APPEND), "fcntl");
}

void ForkStore::set(const std::string& key, const std::string& value) {
  const std::string entry = fmt::format("\n{}\t{}\n", key, value);
  checkSyscall(write(file_.get(), entry.data(), entry.size()), "write");
}

std::string ForkStore::get(const std::string& key, TimePoint deadline, std::stop_token stop) {
  const std::string linePrefix = fmt::format("\n{}\t", key);
  for (; Clock::now() < deadline && !stop.stop_requested(); std::this_thread::sleep_for(1ms)) {
    const Mapping file = Mapping::fromFile(file_, /*writable=*/false);
    std::string_view text(file.as<char>().data(), file.bytes().size());
    const size_t found = text.find(linePrefix);
    if (found == std::string_view::npos) continue;
    text.remove_prefix(found + linePrefix.size());
    if (const size_t end = text.find('\n'); end != std::string_view::npos) {
      return std::string(text.substr(0, end));
    }
  }
  throw PeerLost(fmt::format("no rank set the key {} before the timeout", key));
}

}  // namespace lockstep
