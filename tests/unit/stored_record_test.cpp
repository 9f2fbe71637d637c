// stored/training-job.json is a TrainingJob whose status was written by the operator of commit
// e6bc285, against a mock API server. Pod 1 was OOM-killed at step 40, and its replacement, pod 2,
// is being evicted. Never regenerate the file: it tests backward compatibility.

#include <gmock/gmock.h>

#include "controller/state_json.h"
#include "kube/job_resource.h"

namespace lockstep {
namespace {

Json readStoredTrainingJob() {
  return Json::parse(readText(LOCKSTEP_STORED_SAMPLES "/training-job.json", 1 << 20));
}

Json parseStatusRecord(const Json& resource) {
  return Json::parse(resource.at("status").at("record").get<std::string>());
}

TEST(StoredRecord, RestoresEveryField) {
  const Json resource = readStoredTrainingJob();
  const JobRecord job = kube::readJobRecord(resource);
  EXPECT_EQ(kube::getUploadName(resource), "inputs");
  EXPECT_EQ(job.manifest.spec().training.microBatchSize, 8U);
  EXPECT_EQ(job.manifest.spec().sync.codecName(), "bf16");
  EXPECT_FALSE(job.isSpecNewerThanGeneration);
  EXPECT_EQ(job.generation.number, 2);
  EXPECT_EQ(job.generation.start, (StateVersion{40, 1}));
  EXPECT_EQ(job.state.nextPodNumber, 4);
  EXPECT_EQ(job.state.highestStep, 40);
  EXPECT_EQ(job.state.stepsPerEpoch, 25);
  EXPECT_EQ(job.state.failureCount, 1);
  EXPECT_EQ(job.state.firstUncountedPod, 2);
  EXPECT_THAT(job.state.stoppingPods, testing::ElementsAre(2));
  EXPECT_THAT(job.state.firstFailureMessage, testing::HasSubstr("OOMKilled"));

  // Serializing the result reproduces the stored JSON, so no key was skipped.
  const Json record = parseStatusRecord(resource);
  EXPECT_EQ(Json(job.generation), record.at("generation"));
  EXPECT_EQ(Json(job.state), record.at("memory"));
  Json status = resource.at("status");
  status.erase("record");
  status.erase("selector");
  EXPECT_EQ(Json(job.status), status);
}

TEST(StoredRecord, RejectsAMissingRequiredKey) {
  for (const char* key : {"/format", "/generation", "/generation/number", "/revision", "/memory",
                          "/memory/nextPod", "/memory/outcome", "/microBatchSize", "/upload"}) {
    Json resource = readStoredTrainingJob();
    resource["status"]["record"] =
        parseStatusRecord(resource).patch({{{"op", "remove"}, {"path", key}}}).dump();
    EXPECT_THROW(kube::readJobRecord(resource), Json::exception) << key;
  }
}

}  // namespace
}  // namespace lockstep
