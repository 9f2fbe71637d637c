#pragma once

#include <functional>

#include "base/file.h"
#include "collective/store.h"

namespace lockstep {

// A key-value store for rendezvous, like c10d's FileStore. It has one file for each key, so that
// processes share it without a server.
class DirectoryStore final : public Store {
 public:
  explicit DirectoryStore(Path directory) : directory_(std::move(directory)) {}

  void set(const std::string& key, const std::string& value) override;
  std::string get(const std::string& key, TimePoint deadline, std::stop_token stop) override;
  bool has(const std::string& key) const;

  // Runs once, after the next set(). Tests use it to inject a fault into a rank that is connecting
  // and has just stored its address.
  std::function<void()> afterNextSet;

 private:
  Path getFilePath(std::string key) const;

  Path directory_;
};

}  // namespace lockstep
