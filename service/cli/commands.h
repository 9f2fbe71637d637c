#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// Each command returns its exit status. If it throws an InputError, the process exits with
// kExitBadUsage.

namespace lockstep {

constexpr int kExitJobFailed = 1;
constexpr int kExitBadUsage = 2;

struct ManifestArguments {
  std::string file;
  std::vector<std::string> settings;
};

struct RunArguments {
  ManifestArguments manifest;
  std::string output;
  std::string address;
  bool fresh = false;
};

struct PredictArguments {
  std::string model;
  std::string input;
  std::string output;
  std::vector<std::string> idColumns;
};

struct ServeArguments {
  std::string listen = "127.0.0.1:7470";
  std::string state = "lockstep-state";
  std::string podWrapper;
  std::optional<int> maxWorkers;
  bool plainHttp = false;
  std::string certificate;
  std::string key;
  std::string metricsListen = "127.0.0.1:0";
  std::optional<uint64_t> namespaceCap;
  bool drain = false;

  bool kubernetes = false;
  std::string image;
  std::string cudaImage;
  std::string imagePullPolicy = "IfNotPresent";
  std::string url;
  std::string caFile;
  bool networkPolicies = true;
};

struct ClientArguments {
  std::string name;
  std::string namespaceName;
  bool json = false;
};

struct SubmitArguments {
  ManifestArguments manifest;
  bool upload = false;
  bool wait = false;
};

struct DownloadArguments {
  std::vector<std::string> files;
  std::string output;
  bool force = false;
};

struct BenchAllReduceArguments {
  int workers = 2;
  std::string backend = "auto";
  std::vector<size_t> floats{100, 1'000, 10'000, 100'000, 1'000'000, 6'500'000};
  bool shared = false;
  bool json = false;
};

int runJob(const RunArguments& arguments);
int validateJob(const ManifestArguments& arguments);
int predict(const PredictArguments& arguments);
int serve(const ServeArguments& arguments);
int benchAllReduce(const BenchAllReduceArguments& arguments);

int submitJob(const ClientArguments& client, const SubmitArguments& arguments);
int listJobs(const ClientArguments& client);
int showStatus(const ClientArguments& client);
int showLogs(const ClientArguments& client, bool follow);
int scaleJob(const ClientArguments& client, int replicas);
int suspendJob(const ClientArguments& client, bool suspend);
int downloadFiles(const ClientArguments& client, const DownloadArguments& arguments);
int deleteJob(const ClientArguments& client, bool purge);

}  // namespace lockstep
