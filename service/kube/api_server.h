#pragma once

#include <vector>

#include <nlohmann/json.hpp>

#include "base/synchronized.h"
#include "http/client.h"
#include "spec/yaml.h"

namespace lockstep::kube {

// Identifies a Kubernetes resource type by its API group path and its plural name.
struct ResourceType {
  const char* group;
  const char* plural;

  std::string getAllNamespacesPath() const { return std::string(group) + "/" + plural; }
  // Both functions throw an InputError for a name that Kubernetes does not allow.
  std::string getCollectionPath(const std::string& namespaceName) const;
  std::string getObjectPath(const std::string& namespaceName, const std::string& name) const;
};

constexpr ResourceType kTrainingJobs{"/apis/lockstep.dev/v1alpha1", "trainingjobs"};
constexpr ResourceType kNamespaces{"/api/v1", "namespaces"};
constexpr ResourceType kPods{"/api/v1", "pods"};
constexpr ResourceType kSecrets{"/api/v1", "secrets"};
constexpr ResourceType kEvents{"/api/v1", "events"};
constexpr ResourceType kPvcs{"/api/v1", "persistentvolumeclaims"};
constexpr ResourceType kNetworkPolicies{"/apis/networking.k8s.io/v1", "networkpolicies"};
constexpr ResourceType kLeases{"/apis/coordination.k8s.io/v1", "leases"};

// Returns the value at the JSON pointer, or a JSON null if there is none.
const Json& getField(const Json& object, const char* pointer);
// Returns the string at the JSON pointer, or "" if the value is not a string.
std::string getString(const Json& object, const char* pointer);

// A client for the API server of the cluster that this process runs in. A failed request throws an
// HTTP error with the server's message, or with status 503 if the server is unreachable.
// Thread-safe.
class ApiServer {
 public:
  ApiServer();

  const std::string& serviceNamespace() const { return serviceNamespace_; }

  // A PATCH is sent as a JSON Patch if `body` is an array, and otherwise as a JSON merge patch.
  Json call(const std::string& method, const std::string& path, const Json& body = {});
  Json callAs(const std::string& token, const std::string& method, const std::string& path,
              const Json& body = {});
  // Calls `onItem` for each item of a paginated list, and returns the list's resourceVersion.
  // `query` must end with '?' or '&'.
  std::string list(const std::string& token, const std::string& query,
                   const std::function<void(Json&)>& onItem);

  // Reads the token on every call, because the kubelet rotates it.
  static std::string readServiceAccountToken();
  // Returns the endpoint for callers that need a dedicated connection, such as a watch.
  const http::Endpoint& endpoint() const { return endpoint_; }

 private:
  struct IdleClient {
    std::unique_ptr<http::Client> client;
    TimePoint since;
  };

  std::unique_ptr<http::Client> acquireClient();

  http::Endpoint endpoint_;
  std::string serviceNamespace_;
  Synchronized<std::vector<IdleClient>> idle_;
};

}  // namespace lockstep::kube
