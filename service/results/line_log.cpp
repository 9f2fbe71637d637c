#include "results/line_log.h"

#include <unistd.h>

#include "base/error.h"

namespace lockstep {
namespace {

// Returns the content of `file` up to and including its last newline.
std::string_view getCompleteLines(const Mapping& file) {
  const std::string_view text(file.as<char>().data(), file.bytes().size());
  return text.substr(0, text.rfind('\n') + 1);
}

size_t findLineStart(std::string_view text, size_t position) {
  return text.substr(0, position).rfind('\n') + 1;
}

}  // namespace

LineLog::LineLog(Path path) : path_(std::move(path)), file_(path_, OutputFile::Mode::Append) {
  std::filesystem::resize_file(path_, getCompleteLines(mapFile(path_)).size());
}

void LineLog::append(std::string_view lines) {
  const off_t size = lseek(file_.descriptor().get(), 0, SEEK_END);
  try {
    file_.write(lines);
  } catch (const InputError&) {
    std::ignore = ftruncate(file_.descriptor().get(), size);
    throw;
  }
}

void LineLog::searchBackwards(const std::function<bool(const std::string&)>& accept) const {
  const Mapping file = mapFile(path_);
  for (std::string_view text = getCompleteLines(file); !text.empty();) {
    const size_t start = findLineStart(text, text.size() - 1);
    if (accept(std::string(text.substr(start)))) return;
    text = text.substr(0, start);
  }
}

std::vector<std::vector<std::string>> sampleLines(const Path& path, size_t positionCount,
                                                  size_t runLength) {
  const Mapping file = mapFile(path);
  const std::string_view text = getCompleteLines(file);
  std::vector<std::vector<std::string>> runs;
  for (size_t index = 0; index <= positionCount && !text.empty(); ++index) {
    const auto getRunStart = [&](size_t position) {
      return position > positionCount
                 ? text.size()
                 : findLineStart(text, (text.size() - 1) * position / positionCount);
    };
    std::vector<std::string> run;
    for (size_t position = getRunStart(index);
         position < getRunStart(index + 1) && run.size() < runLength;) {
      position +=
          run.emplace_back(text.substr(position, text.find('\n', position) + 1 - position)).size();
    }
    if (!run.empty()) runs.push_back(std::move(run));
  }
  return runs;
}

}  // namespace lockstep
