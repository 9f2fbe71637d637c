#include <algorithm>
#include <string_view>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "protocol/json.h"

// The JSON in these tests is the released stored and wire format. Do not edit it to match a renamed
// field. Every value differs from its field's default, so a key that is not read fails the test.

namespace lockstep {
namespace {

// Checks that `expected` is unchanged by decoding and encoding, and that decoding fails without any
// one of its keys other than `optionalKeys`. Returns `expected`, for use in enclosing messages.
template <typename Message>
Json expectJsonFormat(const Json& expected,
                      std::initializer_list<std::string_view> optionalKeys = {}) {
  EXPECT_EQ(Json(expected.get<Message>()), expected);
  for (const auto& [key, value] : expected.items()) {
    Json incomplete = expected;
    incomplete.erase(key);
    std::string errorMessage;
    try {
      incomplete.get<Message>();
    } catch (const Json::exception& error) {
      errorMessage = error.what();
    }
    if (std::ranges::contains(optionalKeys, key)) {
      EXPECT_EQ(errorMessage, "");
    } else {
      EXPECT_THAT(errorMessage, testing::HasSubstr("required key '" + key + "'"));
    }
  }
  Json extended = expected;
  extended["keyOfALaterRelease"] = 1;
  EXPECT_EQ(Json(extended.get<Message>()), expected);
  return expected;
}

Json operator""_object(const char* text, size_t length) {
  return Json::parse(std::string_view(text, length));
}

// The nested objects that several messages share.
class ProtocolJson : public testing::Test {
 public:
  Json worker = expectJsonFormat<WorkerId>(R"({"pod": 1, "index": 2})"_object);
  Json version = expectJsonFormat<StateVersion>(R"({"step": 3, "generation": 4})"_object);
  Json record = expectJsonFormat<StepRecord>(
      R"({"step": 1, "time": 2.5, "loss": 3.5, "workers": 4, "generation": 5})"_object);
  Json counters = expectJsonFormat<WorkerCounters>(
      R"({"operations": 1, "bytesSent": 2, "communicationSeconds": 3.5, "samples": 4,
          "phaseSeconds": [1, 2, 3, 4], "bytesBeforeCodec": 5, "bytesAfterCodec": 6})"_object,
      {"operations", "bytesSent", "communicationSeconds", "samples", "phaseSeconds",
       "bytesBeforeCodec", "bytesAfterCodec"});
  Json report = expectJsonFormat<WorkerReport>(
      {{"worker", worker},
       {"process",
        expectJsonFormat<WorkerProcess>(R"({"host": "h", "pid": 1, "metricsUrl": "u"})"_object)},
       {"epoch", expectJsonFormat<EpochSize>(R"({"steps": 1, "samples": 2})"_object)},
       {"finished", record},
       {"records", Json::array({record})},
       {"counters", counters}});
  Json listing = expectJsonFormat<PvcListing>(R"({"files": {"a": 1}, "identity": "i"})"_object);
  Json validation = expectJsonFormat<ValidationMetrics>(
      R"({"loss": 0.5, "accuracy": 0.25, "auc": 0.75, "samples": 1})"_object,
      {"loss", "accuracy", "auc"});
};

TEST_F(ProtocolJson, PinsStartupMessages) {
  expectJsonFormat<GetAssignmentRequest>({{"worker", worker}}, {"worker"});
  expectJsonFormat<Assignment>(
      {{"spec", JobSpec()},
       {"inputs", R"({"data.train.inputs": "a"})"_object},
       {"folder", expectJsonFormat<OutputLocation>(R"({"access": "claim", "path": "p"})"_object)},
       {"preprocessing", R"({"hasCheckpoint": true, "modelMetadata": "m"})"_object}},
      {"preprocessing"});
  expectJsonFormat<InputChecksumsRequest>(
      {{"checksums", R"({"a": "b"})"_object}, {"claim", listing}, {"preprocessingWriter", worker}},
      {"claim", "preprocessingWriter"});
}

TEST_F(ProtocolJson, PinsMembershipMessages) {
  const Json member = expectJsonFormat<MemberInfo>({{"worker", worker},
                                                    {"serial", 1},
                                                    {"lastGeneration", 2},
                                                    {"hostIdentity", "h"},
                                                    {"label", version},
                                                    {"leaving", true},
                                                    {"silentPeer", worker}},
                                                   {"leaving", "silentPeer"});
  const Json generation = expectJsonFormat<Generation>({{"number", 1},
                                                        {"members", Json::array({member})},
                                                        {"source", "member"},
                                                        {"donor", 2},
                                                        {"start", version}});
  expectJsonFormat<JoinRequest>({{"candidate", member}, {"report", report}, {"claim", listing}},
                                {"claim"});
  expectJsonFormat<JoinResponse>(
      {{"kind", "train"}, {"generation", generation}, {"spec", JobSpec()}});
  expectJsonFormat<Heartbeat>({{"generation", 1}, {"leaving", true}, {"report", report}});
  expectJsonFormat<HeartbeatResponse>(
      R"({"directive": "regroup", "loggedStep": 1, "secondsToNext": 0.5})"_object);
  expectJsonFormat<StoreRequest>(R"({"generation": 1, "key": "k", "value": "v"})"_object,
                                 {"value"});
  expectJsonFormat<StoreResponse>(R"({"generationIsOver": true, "value": "v"})"_object, {"value"});
  expectJsonFormat<FatalErrorReport>({{"cause", "c"}, {"hasDiverged", true}, {"report", report}});
  expectJsonFormat<WorkerExited>({{"worker", worker}, {"crash", "c"}});
}

TEST_F(ProtocolJson, PinsFileMessages) {
  const Json fileOps = Json::array(
      {expectJsonFormat<FileOp>(R"({"kind": 4, "name": "n", "text": "t", "offset": 1})"_object)});
  expectJsonFormat<FileOpsResponse>({{"orders", fileOps}, {"refusal", "r"}});
  expectJsonFormat<MirrorRequest>({{"pod", 1}, {"claim", listing}});
  expectJsonFormat<MirrorResponse>({{"orders", fileOps}, {"isDone", true}});
  expectJsonFormat<CheckpointWritten>({{"label", version}, {"report", report}, {"claim", listing}},
                                      {"claim"});
  expectJsonFormat<CheckpointCorrupt>({{"label", version}, {"cause", "c"}, {"claim", listing}},
                                      {"claim"});
  expectJsonFormat<ModelWritten>({{"label", version},
                                  {"validation", validation},
                                  {"report", report},
                                  {"configuration", "c"},
                                  {"claim", listing}},
                                 {"validation", "claim"});
}

TEST_F(ProtocolJson, PinsCommandPodMessages) {
  Json podReport = R"({"pod": 1, "attempt": 2, "rank": 3, "pods": 4, "isRunning": true,
      "hasSucceeded": true, "isLeaving": true, "isOnLoop": true, "hasTrained": true,
      "failure": "f", "failedAt": 0.5, "address": "a", "freePort": 5, "output": "o",
      "events": ["e"], "secondsSinceStep": 1.5})"_object;
  podReport["workers"] = Json::array({report});
  expectJsonFormat<PodReport>(podReport, {"events", "secondsSinceStep"});
  expectJsonFormat<PodCommand>(R"({"kind": 1, "isOnLoop": true, "attempt": 2, "rank": 3, "pods": 4,
      "masterAddress": "a", "masterPort": 5})"_object);
}

TEST_F(ProtocolJson, PinsJobStatus) {
  const Json communication = expectJsonFormat<CommunicationStats>(
      R"({"operations": 1, "bytes": 2, "averageMs": 3.5, "compressionRatio": 4.5})"_object);
  Json workerStatus =
      R"({"rank": 1, "pod": 2, "host": "h", "pid": 3, "metricsUrl": "u", "samples": 4})"_object;
  workerStatus["seconds"] = expectJsonFormat<TimeBreakdown>(
      R"({"data": 1, "compute": 2, "wait": 3, "update": 4})"_object);
  workerStatus["communication"] = communication;
  Json status = R"({"phase": "Running", "observedGeneration": 1, "replicas": 2, "restarts": 3,
      "step": 4, "totalSteps": 5, "loss": 0.5, "samplesPerSecond": 6.5, "secondsLeft": 7.5,
      "generation": 8, "straggler": 9})"_object;
  status["conditions"] = Json::array({expectJsonFormat<Condition>(R"({"type": "t",
      "status": "False", "reason": "r", "message": "m", "lastTransitionTime": "l"})"_object)});
  status["workers"] = Json::array({expectJsonFormat<WorkerStatus>(workerStatus)});
  status["validation"] = validation;
  status["communication"] = communication;
  expectJsonFormat<JobStatus>(status, {"observedGeneration", "restarts", "loss", "samplesPerSecond",
                                       "secondsLeft", "validation", "communication", "straggler"});
}

TEST_F(ProtocolJson, PinsEnumValues) {
  EXPECT_EQ(Json({StateSource::Fresh, StateSource::Checkpoint, StateSource::Member}).dump(),
            R"(["fresh","checkpoint","member"])");
  EXPECT_EQ(Json({JoinAction::Wait, JoinAction::Train, JoinAction::Save, JoinAction::Exit}).dump(),
            R"(["wait","train","save","exit"])");
  EXPECT_EQ(Json({HeartbeatAction::Continue, HeartbeatAction::Reconfigure, HeartbeatAction::Abort})
                .dump(),
            R"(["continue","regroup","abort"])");
  EXPECT_EQ(Json({DirectoryAccess::Shared, DirectoryAccess::Remote, DirectoryAccess::Pvc}).dump(),
            R"(["shared","remote","claim"])");
  EXPECT_EQ(
      Json({Phase::Pending, Phase::Running, Phase::Suspended, Phase::Succeeded, Phase::Failed})
          .dump(),
      R"(["Pending","Running","Suspended","Succeeded","Failed"])");
  EXPECT_EQ(Json({FileOp::Kind::Move, FileOp::Kind::MoveIfAbsent, FileOp::Kind::Remove,
                  FileOp::Kind::Replace, FileOp::Kind::WriteAt})
                .dump(),
            "[0,1,2,3,4]");
  EXPECT_EQ(
      Json({PodCommand::Kind::Continue, PodCommand::Kind::Start, PodCommand::Kind::Stop}).dump(),
      "[0,1,2]");
}

}  // namespace
}  // namespace lockstep
