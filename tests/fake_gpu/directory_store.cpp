#include "fake_gpu/directory_store.h"

#include <algorithm>
#include <thread>

#include "base/error.h"

namespace lockstep {

void DirectoryStore::set(const std::string& key, const std::string& value) {
  replaceFile(getFilePath(key), value, Durability::SurvivesCrash);
  if (afterNextSet) std::exchange(afterNextSet, nullptr)();
}

std::string DirectoryStore::get(const std::string& key, TimePoint deadline, std::stop_token stop) {
  constexpr size_t kMaxValueBytes = 1'000'000;
  while (!has(key)) {
    if (stop.stop_requested() || Clock::now() > deadline)
      throw PeerLost("no rank set the key " + key);
    std::this_thread::sleep_for(1ms);
  }
  return readText(getFilePath(key), kMaxValueBytes);
}

bool DirectoryStore::has(const std::string& key) const {
  return std::filesystem::exists(getFilePath(key));
}

Path DirectoryStore::getFilePath(std::string key) const {
  std::ranges::replace(key, '/', '+');
  return directory_ / key;
}

}  // namespace lockstep
