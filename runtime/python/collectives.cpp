// The C functions behind lockstep/torch/collectives.py.

#include "base/error.h"
#include "base/process.h"
#include "elastic/static_process_group.h"
#include "python/c_api.h"

namespace lockstep {
namespace {

// Sets `key` unless `value` is null. Returns the key's value, or null after a failure.
using StoreCallback = const char* (*)(const char* key, const char* value);

// Adapts a c10d store, which enforces its own timeout.
class CallbackStore final : public Store {
 public:
  explicit CallbackStore(StoreCallback callback) : callback_(callback) {}

  void set(const std::string& key, const std::string& value) override { call(key, value.c_str()); }
  std::string get(const std::string& key, TimePoint /*deadline*/,
                  std::stop_token /*stop*/) override {
    return call(key, nullptr);
  }

 private:
  std::string call(const std::string& key, const char* value) const {
    if (const char* result = callback_(key.c_str(), value)) return result;
    throw PeerLost("the rendezvous failed or timed out on the store key " + key);
  }

  StoreCallback callback_;
};

}  // namespace

// NOLINTNEXTLINE(misc-use-internal-linkage): the C functions that take it must stay exported.
struct PythonGroup {
  PythonGroup(StoreCallback callback, const StaticProcessGroup::Options& options)
      : store(callback), processGroup(store, options) {}

  CallbackStore store;
  StaticProcessGroup processGroup;
  Communicator& comm = processGroup.communicator;
};

LOCKSTEP_PYTHON_API lockstepConnect(StoreCallback store, int rank, int size, double timeoutSeconds,
                                    bool recordsTelemetry, PythonGroup** group,
                                    bool* usesSharedMemory) {
  return catchErrorMessage([&] {
    *group = new PythonGroup(store, {rank, size, fromSeconds(timeoutSeconds),
                                     getEnvOr("MASTER_ADDR", ""), recordsTelemetry});
    *usesSharedMemory = (*group)->comm.supportsZeroCopy();
  });
}

LOCKSTEP_PYTHON_API lockstepAbort(PythonGroup* group) {
  return catchErrorMessage([&] { group->comm.abort(); });
}

LOCKSTEP_PYTHON_API lockstepClose(PythonGroup* group) {
  return catchErrorMessage([&] { delete group; });
}

LOCKSTEP_PYTHON_API lockstepAllReduce(PythonGroup* group, std::byte* data, size_t count, DType type,
                                      Reduction reduction) {
  return catchErrorMessage([&] { group->comm.allReduce({data, count, type}, reduction); });
}

LOCKSTEP_PYTHON_API lockstepReduceScatter(PythonGroup* group, std::byte* data, size_t count,
                                          DType type, Reduction reduction) {
  return catchErrorMessage([&] { group->comm.reduceScatter({data, count, type}, reduction); });
}

LOCKSTEP_PYTHON_API lockstepBroadcast(PythonGroup* group, std::byte* data, size_t bytes, int root) {
  return catchErrorMessage([&] { group->comm.broadcast(asTypedSpan({data, bytes}), root); });
}

LOCKSTEP_PYTHON_API lockstepAllGather(PythonGroup* group, std::byte* data, size_t bytes) {
  return catchErrorMessage([&] { group->comm.allGather(asTypedSpan({data, bytes})); });
}

LOCKSTEP_PYTHON_API lockstepBarrier(PythonGroup* group) {
  return catchErrorMessage([&] { group->comm.barrier(); });
}

LOCKSTEP_PYTHON_API lockstepExchange(PythonGroup* group, std::byte* outgoing, size_t outgoingBytes,
                                     int to, std::byte* incoming, size_t incomingBytes, int from) {
  return catchErrorMessage([&] {
    group->comm.exchange(asTypedSpan({outgoing, outgoingBytes}), to,
                         asTypedSpan({incoming, incomingBytes}), from);
  });
}

}  // namespace lockstep
