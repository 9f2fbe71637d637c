#include <sys/resource.h>

#include <csignal>

#include "checkpoint/checkpoint.h"
#include "formats/safetensors.h"
#include "support/array_files.h"
#include "support/error_message.h"
#include "support/temporary_directory.h"
#include "support/values.h"

namespace lockstep {
namespace {

std::string makeSafetensorsFile(const std::string& header, const std::string& data) {
  return toByteString(std::vector<uint64_t>{header.size()}) + header + data;
}

// Builds a file with a single tensor named "w".
std::string makeSingleTensorFile(std::string_view type, std::string_view shape,
                                 std::string_view offsets, const std::string& data) {
  return makeSafetensorsFile(
      fmt::format(R"({{"w":{{"dtype":"{}","shape":{},"data_offsets":{}}}}})", type, shape, offsets),
      data);
}

class WeightFile : public testing::Test {
 protected:
  std::vector<float> readTwoElementTensor(const std::string& content) const {
    std::vector<float> pair(2);
    SafetensorsFile(directory_.write("weights", content))
        .readInto(std::vector<TensorDescriptor>{{"w", {2}}}, pair);
    return pair;
  }

  std::string readWrittenFile() const { return readText(path_, 1'000'000); }

  TemporaryDirectory directory_;
  Path path_ = directory_.path() / "weights";
  std::vector<TensorDescriptor> descriptors_{{"1.weight", {2, 3}, 0}, {"1.bias", {2}, 6}};
  std::vector<float> values_ = makeRandomFloats(0, 8);
};

using Safetensors = WeightFile;

TEST_F(Safetensors, WritesTheStandardLayoutWithoutGaps) {
  writeSafetensors(path_, std::vector<TensorDescriptor>{{"a", {1, 2}, 0}, {"b", {1}, 3}},
                   std::vector<float>{1, 2, 0, 3}, {{"format", "pt"}});
  std::string header = R"({"__metadata__":{"format":"pt"},)"
                       R"("a":{"data_offsets":[0,8],"dtype":"F32","shape":[1,2]},)"
                       R"("b":{"data_offsets":[8,12],"dtype":"F32","shape":[1]}})";
  header.resize(roundUp<size_t>(header.size(), 8), ' ');
  EXPECT_EQ(readWrittenFile(),
            makeSafetensorsFile(header, toByteString(std::vector<float>{1, 2, 3})));
  EXPECT_EQ(SafetensorsFile(path_).metadata().at("format"), "pt");
}

TEST_F(Safetensors, ReadsEveryFloatDtype) {
  const std::vector<float> pair{1, -2.5};
  EXPECT_EQ(readTwoElementTensor(makeSingleTensorFile("F32", "[2]", "[0,8]", toByteString(pair))),
            pair);
  EXPECT_EQ(readTwoElementTensor(
                makeSingleTensorFile("F64", "[2]", "[0,16]", toByteString<double>({1, -2.5}))),
            pair);
  EXPECT_EQ(readTwoElementTensor(makeSingleTensorFile("F16", "[2]", "[0,4]",
                                                      toByteString<uint16_t>({0x3C00, 0xC100}))),
            pair);
  EXPECT_EQ(readTwoElementTensor(makeSingleTensorFile("BF16", "[2]", "[0,4]",
                                                      toByteString<uint16_t>({0x3F80, 0xC020}))),
            pair);
}

TEST_F(Safetensors, ReportsTheCauseOfRejection) {
  const std::string data = "12345678";
  const std::vector<std::pair<std::string, const char*>> cases{
      {"", "not a safetensors file"},
      {"PK\3\4 a file from torch.save", "not a safetensors file"},
      {makeSafetensorsFile("{}", "").substr(0, 9), "truncated"},
      {makeSafetensorsFile("{", ""), "corrupt"},
      {makeSafetensorsFile("[]", ""), "corrupt"},
      {makeSafetensorsFile(std::string(200'000, '[') + std::string(200'000, ']'), ""), "corrupt"},
      {makeSafetensorsFile(R"({"w":1})", ""), "corrupt"},
      {makeSafetensorsFile("{}", ""), "missing tensor w, expected with shape [2]"},
      {makeSingleTensorFile("F32", "\"2\"", "[0,8]", data), "corrupt"},
      {makeSingleTensorFile("F32", "[2]", "[0]", data), "corrupt"},
      {makeSingleTensorFile("F32", "[2]", "[0,9]", data), "truncated within tensor w"},
      {makeSingleTensorFile("F32", "[2]", "[8,0]", data), "truncated within tensor w"},
      {makeSingleTensorFile("F32", "[2]", "[-8,0]", data), "truncated within tensor w"},
      {makeSingleTensorFile("F32", "[2]", "[0,4]", data), "does not match its shape"},
      {makeSingleTensorFile("F32", "[1,2]", "[0,8]", data), "has shape [1, 2], expected [2]"},
      {makeSingleTensorFile("I32", "[2]", "[0,8]", data), "dtype I32"}};
  for (const auto& testCase : cases) {
    EXPECT_THAT(getErrorMessage([&] { readTwoElementTensor(testCase.first); }),
                testing::AllOf(HasSubstr(path_), HasSubstr(testCase.second)));
  }
}

TEST_F(Safetensors, RejectsUnexpectedTensors) {
  writeSafetensors(path_, descriptors_, values_, {});
  EXPECT_THAT(getErrorMessage(
                  [&] { SafetensorsFile(path_).checkMatches(std::span(descriptors_).first(1)); }),
              HasSubstr("unexpected tensor 1.bias"));
}

TEST_F(Safetensors, RemovesTheFileWhenAWriteFails) {
  rlimit originalLimit{};
  getrlimit(RLIMIT_FSIZE, &originalLimit);
  const rlimit smallLimit{20, originalLimit.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &smallLimit);
  const std::string message =
      getErrorMessage([&] { writeSafetensors(path_, descriptors_, values_, {}); });
  setrlimit(RLIMIT_FSIZE, &originalLimit);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(message, HasSubstr("cannot write " + path_.string()));
  EXPECT_FALSE(std::filesystem::exists(path_));
}

class Checkpoint : public WeightFile {
 protected:
  static constexpr int64_t kStep = 7;

  Checkpoint() { writeCheckpoint(path_, kStep, descriptors_, values_); }

  std::vector<float> read(const std::string& content, int64_t step = kStep) const {
    std::vector<float> state(values_.size());
    readCheckpoint(directory_.write("changed", content), step, descriptors_, state);
    return state;
  }
};

TEST_F(Checkpoint, IsReadBackIntoAnyLayout) {
  EXPECT_TRUE(haveSameBits(read(readWrittenFile()), values_));
  descriptors_ = {{"1.bias", {2}, 0}, {"1.weight", {2, 3}, 2}};
  std::ranges::rotate(values_, values_.begin() + 6);
  EXPECT_TRUE(haveSameBits(read(readWrittenFile()), values_));
}

TEST_F(Checkpoint, DetectsTruncationAtAnyOffset) {
  const std::string content = readWrittenFile();
  for (size_t size = 0; size < content.size(); ++size) {
    EXPECT_THROW(read(content.substr(0, size)), CorruptCheckpoint) << size;
  }
}

// An InputError would fail the job, whereas CorruptCheckpoint falls back to an older checkpoint.
TEST_F(Checkpoint, DetectsAnyBitFlip) {
  const std::string content = readWrittenFile();
  const size_t dataOffset = content.size() - toByteString(values_).size();
  for (size_t bit = 0; bit < content.size() * 8; ++bit) {
    if (content[bit / 8] == ' ' && bit / 8 < dataOffset) continue;  // Skip the header's padding.
    std::string changed = content;
    changed[bit / 8] = static_cast<char>(changed[bit / 8] ^ 1 << bit % 8);
    EXPECT_THROW(read(changed), CorruptCheckpoint) << "byte " << bit / 8;
  }
}

TEST_F(Checkpoint, ChecksumCoversTheNamesAndValuesOfRankTensors) {
  const std::string name = std::string(kRankTensorPrefix) + "0-of-2.residual";
  const std::array residual{1.0F, 2.0F};
  writeCheckpoint(path_, kStep, descriptors_, values_,
                  {{name, std::as_bytes(std::span(residual))}});
  const std::string content = readWrittenFile();
  EXPECT_TRUE(haveSameBits(read(content), values_));
  EXPECT_EQ(openCheckpoint(path_).extractTensors(kRankTensorPrefix).at(name).size(),
            sizeof residual);
  for (const size_t offset : {content.find("0-of-2"), content.size() - 1}) {
    std::string changed = content;
    changed[offset] = static_cast<char>(changed[offset] ^ 1);
    EXPECT_THROW(read(changed), CorruptCheckpoint) << offset;
  }
}

TEST_F(Checkpoint, IsCorruptIfMissingOrWrongStepOrWithoutMetadata) {
  EXPECT_THROW(read(readWrittenFile(), kStep + 1), CorruptCheckpoint);
  EXPECT_THROW(readCheckpoint(directory_.path() / "none", kStep, descriptors_, values_),
               CorruptCheckpoint);
  writeSafetensors(path_, descriptors_, values_, {});
  EXPECT_THROW(read(readWrittenFile()), CorruptCheckpoint);
}

TEST_F(Checkpoint, IsNotCorruptWhenAResourceIsExhausted) {
  for (const int resource : {RLIMIT_AS, RLIMIT_NOFILE}) {
    const auto readWithoutResource = [&] {
      const rlimit none{};
      setrlimit(resource, &none);
      try {
        readCheckpoint(path_, kStep, descriptors_, values_);
      } catch (const ResourceExhausted&) {
        std::_Exit(0);
      }
      std::_Exit(1);
    };
    EXPECT_EXIT(readWithoutResource(), testing::ExitedWithCode(0), "") << resource;
  }
}

TEST_F(Checkpoint, RequestsAnUpgradeForANewerFormat) {
  writeSafetensors(path_, descriptors_, values_, {{"lockstep.checkpoint", "3"}});
  EXPECT_THAT(getErrorMessage([&] { read(readWrittenFile()); }), HasSubstr("upgrade Lockstep"));
  writeSafetensors(path_, {}, {}, {{"lockstep.checkpoint", "3"}});
  EXPECT_THAT(getErrorMessage([&] { read(readWrittenFile()); }), HasSubstr("upgrade Lockstep"));
}

}  // namespace
}  // namespace lockstep
