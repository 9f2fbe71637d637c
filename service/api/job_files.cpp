#include "api/job_files.h"

#include "coordinator/artifact_store.h"
#include "protocol/file_names.h"
#include "protocol/json.h"
#include "protocol/symbolic_links.h"

namespace lockstep {

namespace {

// Appends each file that a symbolic link reaches to `items`, under its path through the link, for
// clients that ignore the response's `links` field.
void appendLinkedFiles(const OutputListing& listing, Json& items) {
  // Without a limit, the item count could reach the link count times the file count.
  constexpr size_t kMaxLinkedFileCount = 100'000;
  const size_t maxSize = items.size() + kMaxLinkedFileCount;
  const auto append = [&](const std::string& name, uint64_t bytes) {
    items.push_back({{"name", name}, {"bytes", bytes}, {"viaLink", true}});
  };
  for (const auto& [link, target] : listing.links) {
    if (listing.files.contains(target)) append(link, listing.files.at(target));
    for (auto file = listing.files.lower_bound(target + "/");
         file != listing.files.end() && file->first.starts_with(target + "/") &&
         items.size() < maxSize;
         ++file) {
      append(link + file->first.substr(target.size()), file->second);
    }
  }
}

}  // namespace

http::Response listFiles(const Path& directory) {
  const OutputListing listing = listFilesAndLinks(directory);
  Json items = Json::array();
  for (const auto& [name, bytes] : listing.files)
    items.push_back({{"name", name}, {"bytes", bytes}});
  appendLinkedFiles(listing, items);
  Json links = Json::array();
  for (const auto& [name, target] : listing.links) {
    links.push_back({{"name", name}});
    if (!target.empty()) links.back()["target"] = target;
  }
  return {.body = toJsonString({{"items", items}, {"links", links}})};
}

http::Response sendFile(const Path& directory, const std::string& name) {
  const std::optional<Path> file = resolveOutputFile(directory, name);
  return file ? makeFileResponse(*file)
              : http::makeProblemResponse(404, "the job has no such file");
}

http::Response sendLog(const Path& directory, const JobHandle& followedJob) {
  if (!std::filesystem::exists(directory))
    return http::makeProblemResponse(404, "the job has never started");
  // Opening job.log creates it if no line has been written yet.
  const OutputFile log(directory / kLogFile, OutputFile::Mode::Append);
  return {.contentType = "text/plain; charset=utf-8",
          .nextChunk = [followedJob, read = makeChunkReader(
                                         directory / kLogFile)]() -> std::optional<std::string> {
            // The job's state is checked before the read, so that no line can be appended after the
            // last read.
            const bool mayGrow = followedJob && !followedJob->isStopped();
            std::string chunk = read();
            if (chunk.empty() && !mayGrow) return std::nullopt;
            if (chunk.empty()) std::this_thread::sleep_for(100ms);
            return chunk;
          }};
}

}  // namespace lockstep
