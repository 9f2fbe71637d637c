#include "pod/worker_environment.h"

#include <unistd.h>

#include "base/error.h"
#include "base/machine.h"
#include "spec/env_expansion.h"

namespace lockstep {

Environment buildWorkerEnvironment(const Assignment& assignment, Environment overrides) {
  for (const EnvVarSpec& entry : assignment.spec.env) {
    if (!entry.value && assignment.output.access == DirectoryAccess::Shared) {
      throw InputError("spec.env: {} has valueFrom, which needs Kubernetes; give a value",
                       entry.name);
    }
  }
  overrides.merge(getEnvironment());
  applyEnv(assignment.spec.env, overrides);
  return overrides;
}

Environment buildCommandVariables(const Assignment& assignment, const PodCommand& start,
                                  int localRank) {
  const JobSpec& spec = assignment.spec;
  const auto text = [](auto number) { return std::to_string(number); };
  const std::string rank = text(start.rank * spec.workersPerPod + localRank);
  const std::string size = text(start.pods * spec.workersPerPod);
  const int podsSharingCores = assignment.output.access == DirectoryAccess::Shared ? start.pods : 1;
  Environment variables{{"RANK", rank},
                        {"ROLE_RANK", rank},
                        {"LOCAL_RANK", text(localRank)},
                        {"GROUP_RANK", text(start.rank)},
                        {"WORLD_SIZE", size},
                        {"ROLE_WORLD_SIZE", size},
                        {"LOCAL_WORLD_SIZE", text(spec.workersPerPod)},
                        {"GROUP_WORLD_SIZE", text(start.pods)},
                        {"ROLE_NAME", "default"},
                        {"MASTER_ADDR", start.masterAddress},
                        {"MASTER_PORT", text(start.masterPort)},
                        {"TORCHELASTIC_RESTART_COUNT", text(start.attempt - 1)},
                        {"TORCHELASTIC_MAX_RESTARTS", text(spec.backoffLimit)},
                        {"TORCHELASTIC_RUN_ID", requireEnv(kJobEnvVar)},
                        {"TORCHELASTIC_USE_AGENT_STORE", "False"},
                        {"TORCHELASTIC_ERROR_FILE", ""},
                        {"PET_NNODES", text(start.pods)},
                        {"PET_NPROC_PER_NODE", text(spec.workersPerPod)},
                        {"PET_NODE_RANK", text(start.rank)},
                        {"PET_MASTER_ADDR", start.masterAddress},
                        {"PET_MASTER_PORT", text(start.masterPort)},
                        {"LOCKSTEP_OUTPUT_DIR", assignment.output.path},
                        {kWorkerEnvVar, text(localRank)}};

  // The user's environment overrides these defaults. USER and HOME have defaults because a pod's
  // UID may have no user name and no home directory.
  const Environment defaults{
      {"OMP_NUM_THREADS",
       text(std::max(1, getUsableCoreCount() / (spec.workersPerPod * podsSharingCores)))},
      {"TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"},
      {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT", text(spec.terminationGracePeriodSeconds)},
      {"PYTHONUNBUFFERED", "1"},
      {"USER", "lockstep"}};
  for (const auto& [name, value] : defaults) variables[name] = getEnvOr(name.c_str(), value);
  if (access(getEnvOr("HOME", "").c_str(), W_OK) != 0) variables["HOME"] = "/tmp";
  return variables;
}

}  // namespace lockstep
