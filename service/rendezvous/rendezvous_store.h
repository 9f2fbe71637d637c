#pragma once

#include <map>
#include <optional>
#include <string>

#include "protocol/messages.h"

namespace lockstep {

// The key-value store through which the workers of one generation (rendezvous round) exchange their
// addresses, like c10d's TCPStore. It does no I/O and is not thread-safe.
class RendezvousStore {
 public:
  // Removes all keys, and sizes the byte limit for the members of `generation`.
  void reset(const Generation& generation);
  // Throws ResourceExhausted once the bytes written since reset() exceed the limit.
  void setValue(const std::string& key, const std::string& value);
  std::optional<std::string> findValue(const std::string& key) const;

 private:
  std::map<std::string, std::string> values_;
  int64_t generation_ = 0;
  size_t writtenBytes_ = 0;
  size_t maxBytes_ = 0;
};

}  // namespace lockstep
