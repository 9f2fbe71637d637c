#include "spec/manifest.h"

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>
#include <rapidcheck/gtest.h>

#include "support/error_message.h"
#include "support/temporary_directory.h"

namespace lockstep {
namespace {

using Settings = std::vector<std::string>;
using testing::AllOf;
using testing::StartsWith;

constexpr const char* kJob = R"(apiVersion: lockstep.dev/v1alpha1
kind: TrainingJob
metadata: {name: example}
spec:
  replicas: 3  # A comment.
  model:
    layers:
      - {type: linear, units: 8}
      - {type: relu}
  data:
    train: {inputs: x.npy, labels: /labels/y.npy}
  training: {epochs: 2, globalBatchSize: 64}
)";

Manifest parseJob(const Settings& settings = {}) {
  return Manifest::parse(kJob, "/jobs", settings);
}

std::string getSettingsError(const Settings& settings) {
  return getErrorMessage([&] { parseJob(settings); });
}

std::string getParseError(const std::string& text) {
  return getErrorMessage([&] { Manifest::parse(text, "/jobs"); });
}

std::string replaceAll(std::string text, std::string_view from, std::string_view to) {
  for (size_t offset = 0; (offset = text.find(from, offset)) != std::string::npos;
       offset += to.size()) {
    text.replace(offset, from.size(), to);
  }
  return text;
}

TEST(Manifest, FillsInTheDefaults) {
  const Manifest manifest = parseJob();
  const JobSpec& spec = manifest.spec();
  EXPECT_EQ(manifest.name(), "example");
  EXPECT_EQ(spec.minReplicas, 1);
  EXPECT_EQ(spec.loss, "crossEntropy");
  EXPECT_TRUE(spec.data.shuffle);
  EXPECT_EQ(spec.data.validation.inputs, "");
  EXPECT_EQ(spec.optimizer.type, "adamw");
  EXPECT_EQ(spec.optimizer.learningRate, 1e-3);
  EXPECT_EQ(spec.optimizer.betas, (std::array{0.9, 0.999}));
  EXPECT_EQ(spec.training.microBatchSize, 22);
  EXPECT_EQ(spec.training.logEvery, 10);
  EXPECT_EQ(spec.sync.backend, "auto");
  EXPECT_EQ(spec.checkpoint.keep, 3);
}

TEST(Manifest, TakesEachOptimizersWeightDecayFromPyTorch) {
  EXPECT_EQ(parseJob().spec().optimizer.weightDecay, 0.01);
  EXPECT_EQ(parseJob({"optimizer.type=adam"}).spec().optimizer.weightDecay, 0);
}

TEST(Manifest, IsIndependentOfEncodingAndFormatting) {
  const Json expected = parseJob().document();
  const std::string job = kJob;
  for (const std::string& text :
       {"\xEF\xBB\xBF" + job, replaceAll(job, "\n", "\r\n"),
        "\xEF\xBB\xBF# Mine\r\n" + replaceAll(job, "\n", "\r\n"), "---\n" + job + "---\n",
        job + "  sync:\n", job.substr(0, job.size() - 1), expected.dump(),
        expected.dump(1, '\t')}) {
    EXPECT_EQ(Manifest::parse(text, "/jobs").document(), expected) << text;
  }
}

RC_GTEST_PROP(Json, ParsesEscapedNonAsciiCharacters, ()) {
  const auto fragmentGenerator =
      rc::gen::element<std::string>("\U0001F600", "\u00E9", "\uD7FB", "\\", "\\ud83d", "u");
  std::string text;
  for (const std::string& fragment :
       *rc::gen::container<std::vector<std::string>>(fragmentGenerator))
    text += fragment;
  const Json document{{"note", text}};
  RC_ASSERT_FALSE(
      parseYaml(document.dump(-1, ' ', /*ensure_ascii=*/true)).dump().compare(document.dump()));
}

TEST(Manifest, ReadsNumbersInEveryForm) {
  for (const char* rate : {"3e-3", "3E-3", "3.0e-3", "+0.003", ".003"}) {
    const std::string text = fmt::format("{}  optimizer: {{learningRate: {}}}", kJob, rate);
    EXPECT_EQ(Manifest::parse(text, "/jobs").spec().optimizer.learningRate, 0.003) << rate;
  }
  EXPECT_EQ(parseJob({"training.epochs=1e3"}).spec().training.epochs, 1000);
  EXPECT_EQ(parseJob({"training.seed=9007199254740993"}).spec().training.seed, 9007199254740993);
}

TEST(Manifest, FollowsAnchorsAndMergeKeys) {
  const std::string text = replaceAll(replaceAll(kJob, "{type: linear", "&wide {type: linear"),
                                      "{type: relu}", "*wide\n      - {<<: *wide, units: 2}");
  const std::vector<LayerSpec> layers = Manifest::parse(text, "/jobs").spec().model.layers;
  ASSERT_EQ(layers.size(), 3);
  EXPECT_EQ(layers[1].units, 8);
  EXPECT_EQ(layers[2].type, "linear");
  EXPECT_EQ(layers[2].units, 2);
}

TEST(Manifest, ResolvesRelativePathsAgainstItsDirectory) {
  const TemporaryDirectory directory;
  const std::map<std::string, Path> expected{{"spec.data.train.inputs", directory.path() / "x.npy"},
                                             {"spec.data.train.labels", "/labels/y.npy"}};
  EXPECT_EQ(Manifest::load(directory.write("job.yaml", kJob)).files(), expected);
  EXPECT_THAT(getErrorMessage([] { Manifest::parse(kJob); }),
              HasSubstr("spec.data.train.inputs: must be an absolute path"));
  EXPECT_THAT(getErrorMessage([&] { Manifest::load(directory.write("bad.yaml", "kind: [")); }),
              HasSubstr("bad.yaml: line"));
}

TEST(Manifest, SuggestsTheNearestFieldForATypo) {
  const std::vector<std::array<const char*, 3>> cases{
      {"replica=2", "spec.replica:", "replicas"},
      {"optimizer.learning_rate=1", "spec.optimizer.learning_rate:", "learningRate"},
      {"training.globalBatch=1", "spec.training.globalBatch:", "globalBatchSize"},
      {"model.layers[0].unit=1", "spec.model.layers[0].unit:", "units"}};
  for (const auto& [setting, path, nearest] : cases) {
    EXPECT_THAT(getSettingsError({setting}),
                AllOf(StartsWith(path), HasSubstr(fmt::format("did you mean '{}'", nearest))));
  }
  EXPECT_THAT(getParseError(replaceAll(kJob, "training:", "traning:")),
              HasSubstr("did you mean 'training'"));
  EXPECT_THAT(getParseError(replaceAll(kJob, "{type: relu}", "{typ: relu}")),
              StartsWith("spec.model.layers[1].typ"));
}

TEST(Manifest, DescribesTheViolatedConstraint) {
  const std::vector<std::pair<const char*, const char*>> cases{
      {"replicas=0", "spec.replicas: must be an integer, at least 1"},
      {"replicas=1.5", "spec.replicas: must be an integer"},
      {"replicas='2'", "spec.replicas: must be an integer"},
      {"replicas=18446744073709551615", "spec.replicas: must be an integer"},
      {"training.seed=-1", "spec.training.seed: must be an integer"},
      {"loss=hinge", "spec.loss: must be one of crossEntropy, binaryCrossEntropy, mse"},
      {"data.shuffle=1", "spec.data.shuffle: must be true or false"},
      {"data.scale=.nan", "spec.data.scale: must be a number"},
      {"data=[]", "spec.data: must be a map"},
      {"model.layers=[]", "spec.model.layers: must be a list of 1 to"},
      {"model.layers={}", "spec.model.layers: must be a list of 1 to"},
      {"model.layers[1]=relu", "spec.model.layers[1]: must be a map"},
      {"model.layers[1]=", "spec.model.layers[1]: must be a map"},
      {"model.layers[1].type=linear", "spec.model.layers[1].units: is required"},
      {"model.layers[1].units=4", "spec.model.layers[1].units: unknown field for relu"},
      {R"(model.weights="a\0b")", "spec.model.weights: a path cannot contain a NUL"},
      {"optimizer.betas=[0.9, 1]",
       "spec.optimizer.betas[1]: must be a number, at least 0, below 1"},
      {"optimizer.momentum=0.9", "spec.optimizer.momentum: unknown field for adamw"},
      {"optimizer={type: sgd, nesterov: true}", "spec.optimizer.nesterov: requires momentum"},
      {"training.globalBatchSize=", "spec.training.globalBatchSize: is required"},
      {"training.epochs=", "spec.training: set exactly one of epochs and steps"},
      {"training.reproducible=true", "spec.training.microBatchSize: is required"},
      {"minReplicas=4", "spec.minReplicas: 4 is more than the 3 replicas"}};
  for (const auto& [setting, message] : cases) {
    EXPECT_THAT(getSettingsError({setting}), StartsWith(message));
  }
}

TEST(Manifest, RejectsUnsafeDirectoryNames) {
  for (const std::string& name : {std::string("../up"), std::string("Upper"), std::string("''"),
                                  std::string(R"("line\n")"), std::string(200'000, 'a')}) {
    EXPECT_THAT(getParseError(replaceAll(kJob, "example", name)),
                StartsWith("metadata.name: must"));
  }
}

TEST(Manifest, RequiresOneValidDocument) {
  const std::string job = kJob;
  const std::vector<std::pair<std::string, const char*>> cases{
      {"# Nothing\n", "empty"},
      {"- 1", "the manifest: must be a map"},
      {job + "  replicas: 2\n", "line 13: duplicate key 'replicas'"},
      {job + "---\n" + job, "2 documents"},
      {job + "  loss: [mse\n", "not valid YAML"},
      {job + "  loss: caf\xE9\n", "line 13: invalid UTF-8"},
      {job + "  [a]: 1\n", "a key must be a scalar"},
      {", " + job, "not valid YAML"},
      {job + "---\n,", "not valid YAML"},
      {job + std::string(Manifest::kMaxBytes, '#'), "over the limit of 1000000 bytes"}};
  for (const auto& [text, cause] : cases) EXPECT_THAT(getParseError(text), HasSubstr(cause));
}

TEST(Manifest, RejectsUnboundedExpansion) {
  const auto makeAliasBomb = [](const std::string& seed, int levels) {
    std::string text = "a0: &a0 " + seed + "\n";
    for (int level = 0; level < levels; ++level) {
      text += fmt::format("a{0}: &a{0} [*a{1}, *a{1}, *a{1}, *a{1}]\n", level + 1, level);
    }
    return text;
  };
  EXPECT_THAT(getParseError(makeAliasBomb("x", 25)), HasSubstr("more than 100000 values"));
  EXPECT_THAT(getParseError(makeAliasBomb(std::string(100'000, 'x'), 5)),
              HasSubstr("more than 4000000 bytes"));
  EXPECT_THAT(getParseError("&self [*self]"), HasSubstr("nested more than"));
  EXPECT_THAT(getParseError("&self {<<: *self}"), HasSubstr("nested more than"));
  EXPECT_THAT(getParseError(std::string(50'000, '[')), HasSubstr("line 1"));
}

TEST(Settings, SetFieldsElementsAndMissingSections) {
  const JobSpec spec = parseJob({"sync.backend=gloo", "spec.replicas=5", "model.layers[0].units=3",
                                 "model.layers.1={type: tanh}", "data.shape=[2, 4]",
                                 "model.weights=a=b", "replicas=2"})
                           .spec();
  EXPECT_EQ(spec.sync.backend, "gloo");
  EXPECT_EQ(spec.replicas, 2);
  EXPECT_EQ(spec.model.layers[0].units, 3);
  EXPECT_EQ(spec.model.layers[1].type, "tanh");
  EXPECT_EQ(spec.data.shape, (Shape{2, 4}));
  EXPECT_EQ(spec.model.weights, "/jobs/a=b");
}

TEST(Settings, ReplaceEpochsBySteps) {
  const TrainingSpec training = parseJob({"training.steps=30"}).spec().training;
  EXPECT_EQ(training.totalSteps(/*stepsPerEpoch=*/100), 30);
}

TEST(Settings, AreNamedInErrors) {
  EXPECT_EQ(getSettingsError({"replicas"}), "--set replicas: expected PATH=VALUE");
  EXPECT_THAT(getSettingsError({"model.layers[2].units=1"}), HasSubstr("has no item '2'"));
  EXPECT_THAT(getSettingsError({"replicas.more=1"}), HasSubstr("inside a scalar value"));
  EXPECT_THAT(getSettingsError({"loss=[mse"}), StartsWith("--set loss=[mse: "));
  EXPECT_THAT(getSettingsError({"caf\xE9=1"}), HasSubstr("unknown field"));
}

TEST(MergePatch, ChangesMutableFieldsAndKeepsTheMicroBatchSize) {
  const JobSpec spec = parseJob({"checkpoint.keep=9"})
                           .applyPatch(R"({"spec": {"replicas": 1, "training": {"steps": 5},
                                                 "checkpoint": null}})")
                           .spec();
  EXPECT_EQ(spec.replicas, 1);
  EXPECT_EQ(spec.training.microBatchSize, 22);
  EXPECT_EQ(spec.training.totalSteps(/*stepsPerEpoch=*/100), 5);
  EXPECT_EQ(spec.checkpoint.keep, 3);
}

TEST(MergePatch, RejectsImmutableFields) {
  const std::vector<std::pair<const char*, const char*>> cases{
      {"metadata: {name: other}", "metadata.name: is immutable"},
      {"spec: {training: {seed: 1}}", "spec.training.seed: is immutable"},
      {"spec: {data: {train: {inputs: /other}}}", "spec.data.train.inputs: is immutable"},
      {"spec: {model: {weights: /start}}", "spec.model.weights: is immutable"},
      {"spec: {replicas: 0}", "spec.replicas: must be"},
      {"spec: null", "spec: is required"},
      {"[]", "the manifest: must be a map"}};
  for (const auto& testCase : cases) {
    EXPECT_THAT(getErrorMessage([&] { parseJob().applyPatch(testCase.first); }),
                StartsWith(testCase.second));
  }
}

TEST(ImmutableDifference, IgnoresMutableFieldsExplicitDefaultsAndFileLocations) {
  for (const char* setting :
       {"replicas=7", "minReplicas=2", "suspend=true", "training.epochs=9", "training.steps=9",
        "training.microBatchSize=1", "training.logEvery=1", "sync.backend=gloo",
        "sync.bucketSizeMb=1", "sync.overlap=false", "sync.balance=true",
        "sync.heartbeatTimeoutSeconds=9", "sync.stallTimeoutSeconds=9", "checkpoint.keep=1",
        "backoffLimit=0", "data.scale=1", "optimizer.type=adamw", "data.train.inputs=/moved"}) {
    EXPECT_EQ(parseJob().findImmutableDifference(parseJob({setting})), std::nullopt) << setting;
  }
}

TEST(ImmutableDifference, NamesTheField) {
  for (const std::string setting :
       {"workersPerPod=2", "loss=mse", "model.layers[0].units=9", "data.shuffle=false",
        "optimizer.learningRate=1", "training.globalBatchSize=8", "training.clipNorm=1",
        "training.schedule.type=cosine"}) {
    EXPECT_EQ(parseJob().findImmutableDifference(parseJob({setting})),
              "spec." + setting.substr(0, setting.find('=')));
  }
  EXPECT_EQ(parseJob({"data.shape=[2]"}).findImmutableDifference(parseJob({"data.shape=[2, 1]"})),
            "spec.data.shape");
}

TEST(ImmutableDifference, IncludesTheMicroBatchOfAReproducibleJob) {
  const auto parseReproducibleJob = [](const std::string& size) {
    return parseJob({"training.reproducible=true", "training.microBatchSize=" + size});
  };
  EXPECT_EQ(parseReproducibleJob("8").findImmutableDifference(parseReproducibleJob("4")),
            "spec.training.microBatchSize");
}

}  // namespace
}  // namespace lockstep
