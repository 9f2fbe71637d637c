#pragma once

#include <stop_token>
#include <string>

#include "base/clock.h"

namespace lockstep {

// The key-value store through which ranks exchange addresses at rendezvous. Only the group's ranks
// may read it. Keys and values are short ASCII strings. Both calls throw PeerLost if the store is
// unreachable.
class Store {
 public:
  virtual ~Store() = default;

  virtual void set(const std::string& key, const std::string& value) = 0;
  // Waits for the key. Throws PeerLost at the deadline, or once a stop is requested.
  virtual std::string get(const std::string& key, TimePoint deadline, std::stop_token stop) = 0;
};

}  // namespace lockstep
