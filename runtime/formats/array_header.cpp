#include "formats/array_header.h"

#include <charconv>
#include <map>
#include <string_view>

#include "base/error.h"

namespace lockstep {
namespace {

using namespace std::string_view_literals;

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr size_t kMaxDimensions = 32;

std::string_view getHeaderBytes(std::string_view file, size_t offset, size_t length) {
  if (offset + length > file.size()) throw DataLoss("the file is truncated within its header");
  return file.substr(offset, length);
}

size_t parseUnsigned(std::string_view bytes, bool bigEndian) {
  size_t value = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    value = value << 8 | static_cast<unsigned char>(bytes[bigEndian ? i : bytes.size() - 1 - i]);
  }
  return value;
}

// Returns the value of `key` in the .npy header's Python dict: the text between `opening` and the
// first character of `closing`.
std::string_view findNpyValue(std::string_view dictionary, std::string_view key, char opening,
                              std::string_view closing) {
  const size_t keyOffset = dictionary.find(fmt::format("'{}'", key));
  const size_t begin = dictionary.find(opening, dictionary.find(':', keyOffset));
  const size_t end =
      begin == std::string_view::npos ? begin : dictionary.find_first_of(closing, begin + 1);
  if (end == std::string_view::npos) throw InputError("the .npy header has no valid '{}'", key);
  return dictionary.substr(begin + 1, end - begin - 1);
}

Shape parseNpyShape(std::string_view text) {
  Shape shape;
  // Also skip 'L', the integer suffix in files that Python 2 wrote.
  for (size_t offset = 0;
       (offset = text.find_first_not_of(" ,L", offset)) != std::string_view::npos;) {
    const auto [end, error] =
        std::from_chars(text.begin() + offset, text.end(), shape.emplace_back());
    if (error != std::errc()) throw InputError("the .npy header has no valid 'shape'");
    offset = static_cast<size_t>(end - text.begin());
  }
  return shape;
}

ArrayHeader parseNpy(std::string_view file) {
  using enum DType;
  static const std::map<std::string_view, DType> kTypes{
      {"f2", U16}, {"f4", F32}, {"f8", F64}, {"i1", I8},  {"i2", I16}, {"i4", I32},
      {"i8", I64}, {"u1", U8},  {"u2", U16}, {"u4", U32}, {"u8", U64}, {"b1", U8}};

  const size_t lengthBytes = getHeaderBytes(file, 6, 1)[0] == 1 ? 2 : 4;
  const size_t length = parseUnsigned(getHeaderBytes(file, 8, lengthBytes), /*bigEndian=*/false);
  const std::string_view dictionary = getHeaderBytes(file, 8 + lengthBytes, length);
  if (dictionary.contains('[')) {
    throw InputError("structured dtypes with named fields are not supported; save a numeric array");
  }
  const std::string_view descriptor = findNpyValue(dictionary, "descr", '\'', "'");
  const auto type = kTypes.find(descriptor.substr(descriptor.empty() ? 0 : 1));
  if (type == kTypes.end()) {
    throw InputError("dtype '{}' is not supported; expected an integer, float or boolean dtype",
                     descriptor);
  }
  return {.shape = parseNpyShape(findNpyValue(dictionary, "shape", '(', ")")),
          .type = type->second,
          .isFloat16 = type->first == "f2",
          .bigEndian = descriptor.front() == '>',
          .columnMajor = findNpyValue(dictionary, "fortran_order", ':', ",}").ends_with("True"),
          .dataOffset = 8 + lengthBytes + length};
}

ArrayHeader parseIdx(std::string_view file) {
  using enum DType;
  static const std::map<char, DType> kTypes{{0x08, U8},  {0x09, I8},  {0x0B, I16},
                                            {0x0C, I32}, {0x0D, F32}, {0x0E, F64}};

  const auto type = kTypes.find(getHeaderBytes(file, 2, 1)[0]);
  if (type == kTypes.end()) throw InputError("the file is neither an IDX nor a .npy file");
  ArrayHeader header{.type = type->second, .bigEndian = true, .dataOffset = 4};
  header.shape.resize(parseUnsigned(getHeaderBytes(file, 3, 1), /*bigEndian=*/true));
  for (size_t& extent : header.shape) {
    extent = parseUnsigned(getHeaderBytes(file, header.dataOffset, 4), /*bigEndian=*/true);
    header.dataOffset += 4;
  }
  return header;
}

}  // namespace

std::string makeNpyFloatHeader(const Shape& shape) {
  constexpr std::string_view kMagicAndVersion("\x93NUMPY\x01\x00", 8);
  constexpr size_t kPrefixBytes = kMagicAndVersion.size() + 2;
  std::string text = "{'descr': '<f4', 'fortran_order': False, 'shape': (";
  for (const size_t extent : shape) text += fmt::format("{},", extent);
  text += ")}";
  text.resize(roundUp(kPrefixBytes + text.size() + 1, kCacheLineBytes) - kPrefixBytes, ' ');
  text.back() = '\n';
  return fmt::format("{}{}{}{}", kMagicAndVersion, static_cast<char>(text.size() % 256),
                     static_cast<char>(text.size() / 256), text);
}

ArrayHeader parseArrayHeader(ConstBytes start) {
  const std::string_view file(reinterpret_cast<const char*>(start.data()),
                              std::min(start.size(), kMaxArrayHeaderBytes));
  if (file.empty()) throw InputError("the file is empty");
  if (file.starts_with("PK")) {
    throw InputError("the file is a zip archive, such as .npz; save each array with numpy.save");
  }
  if (!file.starts_with(kNpyMagic) && !file.starts_with("\0\0"sv)) {
    throw InputError("the file is neither an IDX nor a .npy file");
  }
  ArrayHeader header = file.starts_with(kNpyMagic) ? parseNpy(file) : parseIdx(file);
  if (header.shape.empty() || header.shape.size() > kMaxDimensions) {
    throw InputError("the array has {} dimensions, expected 1 to {}", header.shape.size(),
                     kMaxDimensions);
  }
  return header;
}

}  // namespace lockstep
