#pragma once

#include "base/memory.h"
#include "collective/store.h"

namespace lockstep {

// A Store that is shared with the child processes that are forked after its construction.
class ForkStore final : public Store {
 public:
  ForkStore();

  void set(const std::string& key, const std::string& value) override;
  std::string get(const std::string& key, TimePoint deadline, std::stop_token stop) override;

 private:
  FileDescriptor file_;
};

}  // namespace lockstep
