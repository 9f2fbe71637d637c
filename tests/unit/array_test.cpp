#include "formats/array.h"

#include <gtest/gtest.h>
#include <libdeflate.h>
#include <rapidcheck/gtest.h>

#include "support/array_files.h"
#include "support/error_message.h"
#include "support/temporary_directory.h"
#include "support/values.h"

namespace lockstep {
namespace {

using namespace std::string_literals;

std::string compressGzip(const std::string& content) {
  libdeflate_compressor* compressor = libdeflate_alloc_compressor(1);
  std::string compressed(libdeflate_gzip_compress_bound(compressor, content.size()), '\0');
  compressed.resize(libdeflate_gzip_compress(compressor, content.data(), content.size(),
                                             compressed.data(), compressed.size()));
  libdeflate_free_compressor(compressor);
  return compressed;
}

template <typename T>
std::string toBigEndianBytes(const std::vector<T>& values) {
  std::string bytes = toByteString(values);
  for (auto offset = bytes.begin(); offset != bytes.end(); offset += sizeof(T))
    std::reverse(offset, offset + sizeof(T));
  return bytes;
}

std::string makeIdxFile(char type, const std::vector<uint32_t>& shape, const std::string& data) {
  return "\0\0"s + type + static_cast<char>(shape.size()) + toBigEndianBytes(shape) + data;
}

class ArrayFile : public testing::Test {
 protected:
  template <typename T>
  void expectArray(const std::string& content, const Shape& shape, const std::vector<T>& values) {
    for (const std::string& stored : {content, compressGzip(content)}) {
      const Path path = directory_.write("array", stored);
      const Array array = readArray(path);
      EXPECT_EQ(array.shape, shape);
      EXPECT_EQ(readArrayShape(path), shape);
      EXPECT_EQ(array.values.type, getDType<T>());
      EXPECT_EQ(reinterpret_cast<uintptr_t>(array.values.data) % sizeof(T), 0);
      EXPECT_TRUE(haveSameBits(array.values.bytes(), values));
    }
  }

  std::string getReadError(const std::string& content) {
    const Path path = directory_.write("array", content);
    std::string message = getErrorMessage([&] { readArray(path); });
    EXPECT_THAT(message, HasSubstr(path));
    return message;
  }

  TemporaryDirectory directory_;
};

TEST_F(ArrayFile, ReadsEveryNpyDtypeInBothByteOrders) {
  const std::array codes{"f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"};
  for (size_t type = 0; type < codes.size(); ++type) {
    SCOPED_TRACE(codes[type]);
    visitDType(static_cast<DType>(type), [&]<typename T>(T) {
      const auto values = makeSmallIntegers<T>(type, 6);
      expectArray(makeNpyFile("<"s + codes[type], "2, 3", toByteString(values)), {2, 3}, values);
      expectArray(makeNpyFile(">"s + codes[type], "6,", toBigEndianBytes(values)), {6}, values);
    });
  }
}

TEST_F(ArrayFile, ReadsNpyBoolAndFloat16) {
  expectArray(makeNpyFile("|b1", "3,", "\1\0\1"s), {3}, std::vector<uint8_t>{1, 0, 1});
  const std::vector<uint16_t> halves{0x3C00, 0xC100, 0x0001};
  const std::vector<float> widened{1, -2.5, 0x1p-24};
  expectArray(makeNpyFile("<f2", "3,", toByteString(halves)), {3}, widened);
  expectArray(makeNpyFile(">f2", "3,", toBigEndianBytes(halves)), {3}, widened);
}

TEST_F(ArrayFile, ReadsNpyInFortranOrder) {
  constexpr size_t kRows = 70;
  const auto rowMajor = tabulate(kRows * 2 * 3, [](size_t i) { return static_cast<int32_t>(i); });
  const auto columnMajor = tabulate(rowMajor.size(), [&](size_t i) {
    return rowMajor[i % kRows * 6 + i / kRows % 2 * 3 + i / kRows / 2];
  });
  expectArray(makeNpyFile("<i4", "70, 2, 3", toByteString(columnMajor), "True"), {kRows, 2, 3},
              rowMajor);
  expectArray(makeNpyFile(">i4", "70, 2, 3", toBigEndianBytes(columnMajor), "True"), {kRows, 2, 3},
              rowMajor);
}

TEST_F(ArrayFile, ReadsNpyFromOtherWriters) {
  const std::vector<double> values{1.5, -2};
  const std::string dictionary = "{'shape':(2L,),'fortran_order':False,'descr':'<f8'}";
  const auto length = static_cast<char>(dictionary.size());
  expectArray("\x93NUMPY\1\0"s + length + '\0' + dictionary + toByteString(values), {2}, values);
  expectArray("\x93NUMPY\2\0"s + length + "\0\0\0"s + dictionary + toByteString(values), {2},
              values);
}

TEST_F(ArrayFile, ReadsEmptyArray) {
  expectArray(makeNpyFile(">f4", "0, 5", "", "True"), {0, 5}, std::vector<float>());
}

TEST_F(ArrayFile, ReadsIdx) {
  const auto pixels = makeSmallIntegers<uint8_t>(0, 300 * 2 * 3);
  expectArray(makeIdxFile(0x08, {300, 2, 3}, toByteString(pixels)), {300, 2, 3}, pixels);
  const std::vector<int16_t> shorts{-300, 2};
  expectArray(makeIdxFile(0x0B, {2}, toBigEndianBytes(shorts)), {2}, shorts);
  const std::vector<double> doubles{0.1, -7};
  expectArray(makeIdxFile(0x0E, {1, 2}, toBigEndianBytes(doubles)), {1, 2}, doubles);
}

TEST_F(ArrayFile, ReadsMultiMemberGzip) {
  const auto values = makeRandomFloats(0, 50'000);
  const std::string content = makeNpyFile("<f4", "50000,", toByteString(values));
  const Path path = directory_.write(
      "array", compressGzip(content.substr(0, 999)) + compressGzip(content.substr(999)));
  EXPECT_TRUE(haveSameBits(readArray(path).values.bytes(), values));
}

TEST_F(ArrayFile, RejectsTruncationAtAnyOffset) {
  const std::string data = toByteString(makeRandomFloats(0, 6));
  for (const std::string& content :
       {makeNpyFile("<f4", "2, 3", data), makeIdxFile(0x0D, {2, 3}, data)}) {
    const std::string compressed = compressGzip(content);
    for (size_t size = 0; size < content.size(); ++size) {
      getReadError(content.substr(0, size));
      getReadError(compressGzip(content.substr(0, size)));
    }
    for (size_t size = 0; size < compressed.size(); ++size)
      getReadError(compressed.substr(0, size));
    EXPECT_THAT(getReadError(content.substr(0, content.size() - 1)), HasSubstr("truncated"));
  }
}

TEST_F(ArrayFile, ReportsTheCauseOfRejection) {
  const std::string large = makeNpyFile("<f4", "50000,", toByteString(makeRandomFloats(0, 50'000)));
  std::string corrupt = compressGzip(large);
  corrupt[corrupt.size() - 100] ^= 1;
  const std::vector<std::pair<std::string, const char*>> cases{
      {"", "empty"},
      {"label,pixel1\n", "neither an IDX nor a .npy"},
      {"PK\3\4", ".npz"},
      {large + "x", "too long"},
      {compressGzip(large + "x"), "longer than the expected"},
      {corrupt, "corrupt"},
      {makeNpyFile("|O", "1,", "12345678"), "type '|O'"},
      {makeNpyFile("<c8", "1,", "12345678"), "type '<c8'"},
      {makeNpyFile("", "1,", "1"), "type ''"},
      {makeNpyFile("[('x', '<f4')]", "1,", "1234"), "named fields"},
      {makeNpyFile("<f4", "", "1234"), "0 dimensions"},
      {makeNpyFile("<f4", "-1,", "1234"), "'shape'"},
      {makeNpyFile("<f4", "99999999999999999999999,", ""), "'shape'"},
      {makeNpyFile("<f4", "4294967296, 4294967296", ""), "too large"},
      {compressGzip(makeNpyFile("<f8", "1000000, 1000000", "")), "more than this machine's memory"},
      {"\x93NUMPY\2\0\xFF\xFF\xFF\xFF{"s, "within its header"},
      {makeIdxFile(0x07, {1}, "1"), "neither an IDX nor a .npy"},
      {makeIdxFile(0x08, std::vector<uint32_t>(40, 1), "1"), "40 dimensions"},
      {makeIdxFile(0x08, {UINT32_MAX, UINT32_MAX, UINT32_MAX}, ""), "too large"}};
  for (const auto& [content, cause] : cases) EXPECT_THAT(getReadError(content), HasSubstr(cause));
}

TEST_F(ArrayFile, RequiresARegularFile) {
  EXPECT_THAT(getErrorMessage([&] { readArray(directory_.path() / "x.npy"); }),
              HasSubstr("x.npy: No such file"));
  EXPECT_THAT(getErrorMessage([&] { readArray(directory_.path()); }),
              HasSubstr("not a regular file"));
}

RC_GTEST_PROP(CorruptArrayFile, IsRejectedOrMatchesItsShape,
              (bool isNpy, uint8_t offset, char byte)) {
  const std::string data = toByteString(makeRandomFloats(0, 6));
  std::string content =
      isNpy ? makeNpyFile(">f4", "2, 3", data, "True") : makeIdxFile(0x0D, {2, 3}, data);
  content[offset % (content.size() - data.size())] = byte;
  const TemporaryDirectory directory;
  try {
    const Array array = readArray(directory.write("array", content));
    RC_ASSERT(array.values.count == countElements(array.shape));
  } catch (const InputError& error) {
    RC_ASSERT(std::string(error.what()).starts_with(directory.path().string()));
  }
}

}  // namespace
}  // namespace lockstep
