#include "formats/gzip.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <climits>
#include <memory>

#include <libdeflate.h>

#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"

namespace lockstep {

bool isGzip(ConstBytes file) {
  return file.size() >= 2 && file[0] == std::byte{0x1F} && file[1] == std::byte{0x8B};
}

// This uses zlib, which can stop early. libdeflate cannot, but is over twice as fast on a full
// file.
std::vector<std::byte> gunzipPrefix(ConstBytes file, size_t limit) {
  constexpr int kGzipWindow = MAX_WBITS + 16;
  std::vector<std::byte> start(limit);
  z_stream stream{.next_in = reinterpret_cast<const Bytef*>(file.data()),
                  .avail_in = static_cast<uInt>(std::min<size_t>(file.size(), UINT_MAX)),
                  .next_out = reinterpret_cast<Bytef*>(start.data()),
                  .avail_out = static_cast<uInt>(limit)};
  ensure(inflateInit2(&stream, kGzipWindow) == Z_OK, "inflateInit2 must succeed");
  const int result = inflate(&stream, Z_SYNC_FLUSH);
  inflateEnd(&stream);
  if (result != Z_STREAM_END && stream.avail_out > 0) {
    throw DataLoss("the gzip data is truncated or corrupt");
  }
  start.resize(stream.total_out);
  return start;
}

Mapping gunzip(ConstBytes file, size_t size) {
  if (size > getUsableMemoryBytes()) {
    throw ResourceExhausted(
        "the decompressed size is {}, more than this machine's memory; decompress the file with "
        "gunzip",
        formatBytes(static_cast<double>(size)));
  }
  const std::unique_ptr<libdeflate_decompressor, decltype(&libdeflate_free_decompressor)> inflater(
      libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  Mapping content = Mapping::anonymous(size);
  Bytes unfilled = content.bytes();
  // A gzip file is a series of members.
  while (isGzip(file)) {
    size_t consumed = 0;
    size_t produced = 0;
    const libdeflate_result result =
        libdeflate_gzip_decompress_ex(inflater.get(), file.data(), file.size(), unfilled.data(),
                                      unfilled.size(), &consumed, &produced);
    if (result != LIBDEFLATE_SUCCESS) {
      throw DataLoss("the gzip data is truncated, corrupt or longer than the expected {} bytes",
                     size);
    }
    file = file.subspan(consumed);
    unfilled = unfilled.subspan(produced);
  }
  if (!unfilled.empty()) throw DataLoss("the file is truncated by {} bytes", unfilled.size());
  return content;
}

}  // namespace lockstep
