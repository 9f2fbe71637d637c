#pragma once

#include "api/job_store.h"
#include "local/local_service.h"

namespace lockstep {

// Serves the jobs of a LocalService. A single bearer token grants all permissions.
class LocalStore final : public JobStore {
 public:
  LocalStore(LocalService& service, const ArtifactStore& artifacts, std::string token)
      : service_(service), artifacts_(artifacts), token_(std::move(token)) {}

  JobTable& table() override { return service_.jobs(); }
  bool authenticate(const std::string& token) override {
    return http::areSecretsEqual(token, token_);
  }
  void checkUploadPermission(const Caller& /*caller*/) override {}
  Path getInputDirectory(const Caller& caller, const std::string& upload) override;
  void validate(const Caller& caller, const Manifest& manifest, const JobSize& size) override;
  Json create(const Caller& caller, const Manifest& manifest, const std::string& upload) override;
  std::vector<Json> list(const Caller& caller, DeletionState deletionState) override;
  std::optional<JobView> find(const Caller& caller, DeletionState deletionState,
                              const std::string& key) override;
  Json patch(const Caller& caller, const JobView& job, const std::string& mergePatch) override;
  void remove(const Caller& caller, const JobView& job, DeletionState from,
              DeletionState to) override;
  void collectGarbage() override { service_.collectGarbage(); }
  std::set<Path> listUploadsInUse() override;

 private:
  JobHandle getJob(const JobView& view);

  LocalService& service_;
  const ArtifactStore& artifacts_;
  std::string token_;
};

}  // namespace lockstep
