#pragma once

#include <map>
#include <thread>

#include "kube/api_server.h"

namespace lockstep::kube {

// Lists and watches one resource collection on its own thread, like a client-go informer. It
// reconnects after any failure.
class Watch {
 public:
  // For a deleted object, only the metadata is guaranteed to be present. If the handler throws, it
  // is called again for that object within 30 s.
  using Handler = std::function<void(const Json& object, bool isDeleted)>;

  // Calls `handler` for all existing objects before it returns, or throws. `query` must end with
  // '?' or '&'.
  Watch(ApiServer& api, std::string query, Handler handler);

 private:
  void run(const std::stop_token& stop);
  void relist();
  void streamEvents();
  void handleWatchEvent(const Json& event);
  void dispatchObject(const Json& object, bool isDeleted);

  ApiServer& api_;
  std::string query_;
  Handler handler_;
  http::Client client_;
  std::string resourceVersion_;               // Empty if a relist is needed.
  std::map<std::string, Json> knownObjects_;  // The key is the object's UID.
  // Maps a UID to the object and the `isDeleted` argument for which the handler has thrown.
  std::map<std::string, std::pair<Json, bool>> failedEvents_;
  std::jthread thread_;
};

}  // namespace lockstep::kube
