#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include "protocol/file_names.h"
#include "results/chart.h"
#include "results/line_log.h"
#include "results/mirror.h"
#include "results/publishing.h"
#include "results/step_log.h"
#include "support/temporary_directory.h"

namespace lockstep {
namespace {

using testing::ElementsAre;

TEST(StepLog, WritesEachStepOnceAfterAPartialLine) {
  const TemporaryDirectory directory;
  const Path file = directory.path() / kStepLogFile;
  StepLog(directory.path()).append(std::array{StepRecord{1, 1.5, 0.25, 2, 1}});
  OutputFile(file, OutputFile::Mode::Append).write(R"({"step":2,"ti)");
  StepLog(directory.path())
      .append(std::array{StepRecord{1, 9, 9, 9, 9}, StepRecord{2, 2.5, 1, 3, 2}});
  EXPECT_EQ(readText(file, 1000),
            R"({"step":1,"time":1.500000,"loss":0.25,"workers":2,"generation":1})"
            "\n"
            R"({"step":2,"time":2.500000,"loss":1,"workers":3,"generation":2})"
            "\n");
}

RC_GTEST_PROP(LineLog, SampleIsOrderedAndIncludesFirstAndLastLines, ()) {
  const int count = *rc::gen::inRange(1, 500);
  const size_t positionCount = *rc::gen::inRange<size_t>(1, 50);
  std::string text;
  for (int line = 0; line < count; ++line) text += std::to_string(line) + "\n";
  const TemporaryDirectory directory;
  std::vector<int> sampled;
  for (const auto& run : sampleLines(directory.write("log", text + "cut"), positionCount, 3)) {
    for (const std::string& line : run) sampled.push_back(std::stoi(line));
  }
  RC_ASSERT(sampled.front() == 0 && sampled.back() == count - 1);
  RC_ASSERT(std::ranges::adjacent_find(sampled, std::greater_equal()) == sampled.end());
  RC_ASSERT(sampled.size() <= 3 * (positionCount + 1));
}

TEST(Publishing, KeepsTheLatestCheckpointsAndDiscardsStaleOnes) {
  const TemporaryDirectory directory;
  makeDirectory(directory.path() / kStagingDirectory);
  for (const StateVersion version : {StateVersion{0, 1}, StateVersion{10, 1}, StateVersion{20, 2},
                                     StateVersion{15, 1}, StateVersion{20, 1}}) {
    directory.write((Path(kStagingDirectory) / getStagedCheckpointName(version, {})).string(),
                    "state");
    applyFileOps(directory.path(), planPublishCheckpoint(listOutputFiles(directory.path()), version,
                                                         {}, /*keepCount=*/2));
  }
  EXPECT_THAT(listCheckpoints(listOutputFiles(directory.path())),
              ElementsAre(StateVersion{10, 1}, StateVersion{20, 2}));
  EXPECT_TRUE(std::filesystem::is_empty(directory.path() / kStagingDirectory));
}

RC_GTEST_PROP(Mirror, CopiesALogCompletelyDespiteRepeatedOrLateFileOps, ()) {
  const TemporaryDirectory service;
  const TemporaryDirectory pvc;
  std::string text;
  std::vector<FileOps> planned;
  for (int round = *rc::gen::inRange(1, 8); round > 0; --round) {
    text += std::string(*rc::gen::element(1, 700'000), static_cast<char>('a' + round)) + "\n";
    service.write(kStepLogFile, text + "unfinished");
    planned.push_back(planMirror(service.path(), listOutputFiles(pvc.path()), /*isFinal=*/false));
    applyFileOps(pvc.path(), *rc::gen::elementOf(planned));
  }
  for (FileOps operations;
       !(operations = planMirror(service.path(), listOutputFiles(pvc.path()), true)).empty();) {
    applyFileOps(pvc.path(), operations);
  }
  RC_ASSERT_FALSE(readText(pvc.path() / kStepLogFile, text.size()).compare(text));
}

TEST(Chart, EscapesHtmlInEventMessages) {
  const std::string svg = Chart(0, 1).renderSvg({{.message = "</title><script>&\"'"}});
  EXPECT_THAT(svg, testing::HasSubstr("&#60;/title&#62;&#60;script&#62;&#38;&#34;&#39;"));
}

}  // namespace
}  // namespace lockstep
