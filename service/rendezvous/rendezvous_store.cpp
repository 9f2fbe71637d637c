#include "rendezvous/rendezvous_store.h"

#include "base/error.h"

namespace lockstep {
namespace {

// On Kubernetes the pods run user code, and one job must not exhaust the operator's memory.
constexpr size_t kMaxStoreBytesPerWorker = size_t{1} << 20;

}  // namespace

void RendezvousStore::reset(const Generation& generation) {
  values_.clear();
  generation_ = generation.number;
  writtenBytes_ = 0;
  maxBytes_ = kMaxStoreBytesPerWorker * generation.members.size();
}

void RendezvousStore::setValue(const std::string& key, const std::string& value) {
  writtenBytes_ += key.size() + value.size() + sizeof(*values_.begin());
  if (writtenBytes_ > maxBytes_) {
    throw ResourceExhausted(
        "rendezvous store of generation {} holds {} bytes; the limit is {} ({} per worker)",
        generation_, writtenBytes_, maxBytes_, kMaxStoreBytesPerWorker);
  }
  values_[key] = value;
}

std::optional<std::string> RendezvousStore::findValue(const std::string& key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace lockstep
