#pragma once

#include "api/job_store.h"
#include "kube/operator.h"

namespace lockstep {

// Calls the Kubernetes API server with the caller's own token, so that RBAC and admission control
// apply. Permission to read a job includes its files.
class ClusterStore final : public JobStore {
 public:
  ClusterStore(kube::ApiServer& api, kube::Operator& jobs, const ArtifactStore& artifacts)
      : api_(api), operator_(jobs), artifacts_(artifacts) {}

  JobTable& table() override { return operator_.jobs(); }
  bool authenticate(const std::string& token) override;
  void checkUploadPermission(const Caller& caller) override { checkPermission(caller, "create"); }
  Path getInputDirectory(const Caller& caller, const std::string& upload) override;
  void validate(const Caller& caller, const Manifest& manifest, const JobSize& size) override;
  Json create(const Caller& caller, const Manifest& manifest, const std::string& upload) override;
  std::vector<Json> list(const Caller& caller, DeletionState deletionState) override;
  std::optional<JobView> find(const Caller& caller, DeletionState deletionState,
                              const std::string& key) override;
  Json patch(const Caller& caller, const JobView& job, const std::string& mergePatch) override;
  void remove(const Caller& caller, const JobView& job, DeletionState from,
              DeletionState to) override;
  void collectGarbage() override { operator_.collectGarbage(); }
  std::set<Path> listUploadsInUse() override { return operator_.listUploadsInUse(); }

 private:
  void checkPermission(const Caller& caller, const std::string& verb, const std::string& name = "");
  std::optional<JobView> findDeletedJobResults(const Path& directory);
  Json addLiveStatus(Json resource);

  kube::ApiServer& api_;
  kube::Operator& operator_;
  const ArtifactStore& artifacts_;
};

}  // namespace lockstep
