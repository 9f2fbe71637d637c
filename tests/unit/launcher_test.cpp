#include <gtest/gtest.h>

#include "base/error.h"
#include "spec/env_expansion.h"
#include "spec/launcher_validation.h"

namespace lockstep {
namespace {

std::string listLaunchers(const std::string& script) {
  std::string names;
  for (const LauncherCall& call :
       findLauncherCalls({"/bin/bash", "-eo", "pipefail", "-lc", script})) {
    names += fmt::format("{};", getLauncherName(call.kind));
  }
  return names;
}

bool isLauncherAccepted(const std::string& script, const JobTopology& shape) try {
  checkLauncherCall(findLauncherCalls({"sh", "-c", script}).at(0), shape);
  return true;
} catch (const InputError&) {
  return false;
}

TEST(Launchers, AreFoundInCommandPosition) {
  for (const char* script :
       {"torchrun a.py", "cd x&&A=1 exec /opt/bin/torchrun a.py",
        "python3 -u -m torch.distributed.run a.py", "$PYTHON -m torch.distributed.launch a.py",
        "if true; then \\\n 'torchrun' a.py; fi",
        "# it's a comment\n>log 2>&1 timeout 1h torchrun a.py",
        "conda run -n deepspeed torchrun a.py", "$VENV/bin/torchrun a.py",
        "python /opt/bin/torchrun a.py"}) {
    EXPECT_EQ(listLaunchers(script), "torchrun;") << script;
  }
  EXPECT_EQ(listLaunchers("uv run accelerate launch a.py | tee log; deepspeed b.py"),
            "accelerate launch;deepspeed;");
}

TEST(Launchers, AreNotFoundInArguments) {
  for (const char* script :
       {"pip install deepspeed", "uv pip install deepspeed", "python a.py --strategy deepspeed",
        "uv run --with deepspeed a.py torchrun", "echo 'a; torchrun'", "true >torchrun",
        "accelerate env", "ls $(which torchrun)", "true # ; torchrun", "echo \"unterminated \\"}) {
    EXPECT_EQ(listLaunchers(script), "") << script;
  }
}

TEST(Launchers, OptionsMustMatchTheJobShape) {
  const JobTopology shape{.minPodCount = 2, .maxPodCount = 2, .workersPerPod = 4};
  for (const char* script :
       {"torchrun --nnodes 2 --nproc_per_node=4 a.py --standalone",
        "torchrun --node-rank=$R --nnodes $(N) a.py", "PET_NNODES=1 torchrun --nnodes 2 a.py",
        "PET_STANDALONE=0 PET_NODE_RANK=$R torchrun a.py", "torchrun a.py PET_NNODES=1",
        "torchrun --nnodes=1:4 --rdzv-backend c10d a.py", "torchrun -m a --nnodes=1",
        "accelerate launch --num_processes 8 --multi_gpu a.py", "deepspeed --num_gpus 4 a.py"}) {
    EXPECT_TRUE(isLauncherAccepted(script, shape)) << script;
  }
  for (const char* script :
       {"torchrun --standalone a.py", "torchrun --tee 3 --nnode 1 a.py",
        "torchrun --nnodes=1:4 a.py", "torchrun --nproc 2 a.py",
        "torchrun --nproc-per-node auto a.py", "torchrun --node_rank 0 a.py",
        "torchrun --rdzv-endpoint localhost:0 a.py", "PET_NNODES=1 torchrun a.py",
        "export PET_STANDALONE=1; torchrun a.py", "env PET_NPROC_PER_NODE=2 torchrun a.py",
        "accelerate launch --cpu --num-processes 4 a.py", "accelerate launch --num_machines 1 a.py",
        "deepspeed -H hosts a.py", "deepspeed --include localhost:0 a.py"}) {
    EXPECT_FALSE(isLauncherAccepted(script, shape)) << script;
  }
  EXPECT_TRUE(
      isLauncherAccepted("torchrun --standalone --nproc-per-node 4 a.py", {.workersPerPod = 4}));
  EXPECT_FALSE(
      isLauncherAccepted("torchrun --nnodes 2 a.py", {.minPodCount = 1, .maxPodCount = 2}));
}

TEST(EnvExpansion, ReplacesOnlyDefinedReferences) {
  const Environment variables{{"A", "$(B)"}, {"B", "b"}};
  EXPECT_EQ(expandReferences("$(A)-$(B)$(C) $$(B) $$$(B) $B $$ $() $(B", variables),
            "$(B)-b$(C) $(B) $b $B $$ $() $(B");
}

TEST(EnvExpansion, RejectsExponentialGrowth) {
  Environment variables{{"A", "a"}};
  EXPECT_THROW(applyEnv(std::vector<EnvVarSpec>(100, {"A", "$(A)$(A)"}), variables), InputError);
}

}  // namespace
}  // namespace lockstep
