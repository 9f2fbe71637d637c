#include "protocol/symbolic_links.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep {
namespace {

bool isContainedName(const Path& name) {
  return name.has_filename() && name.is_relative() && !name.native().contains('\0') &&
         !std::ranges::contains(name, "..") && !isTemporaryPath(name);
}

// Resolves all links in `path`. Returns it relative to `directory`, or an empty path if it is
// outside.
Path resolveWithin(const Path& directory, const Path& path) {
  std::error_code error;
  const Path root = std::filesystem::canonical(directory, error);
  if (error) return {};
  const Path name = std::filesystem::weakly_canonical(path, error).lexically_relative(root);
  return !error && isContainedName(name) ? name : Path();
}

Path readLinkFile(const Path& file) {
  constexpr size_t kMaxTargetBytes = 4096;
  std::error_code error;
  if (!is_regular_file(symlink_status(file, error)) || file_size(file, error) > kMaxTargetBytes) {
    return {};
  }
  const Path target = readText(file, kMaxTargetBytes);
  return isContainedName(target) ? target : Path();
}

}  // namespace

OutputListing listFilesAndLinks(const Path& directory) {
  std::vector<std::string> linkNames;
  OutputListing listing{.files = listFilesRecursively(directory, &linkNames)};
  for (const std::string& name : linkNames) {
    std::error_code removed;
    const Path link = directory / name;
    const Path target = link.parent_path() / read_symlink(link, removed);
    if (!removed) listing.links[name] = resolveWithin(directory, target);
  }
  std::erase_if(listing.files, [&](const auto& file) {
    const std::string& name = file.first;
    if (!name.ends_with(kLinkFileSuffix)) return false;
    listing.links[name.substr(0, name.rfind('.'))] = readLinkFile(directory / name);
    return true;
  });
  return listing;
}

std::optional<Path> resolveOutputFile(const Path& directory, const std::string& name) {
  if (!isContainedName(name)) return std::nullopt;
  std::error_code error;
  Path resolved;
  for (const Path& component : Path(name)) {
    resolved /= component;
    if (exists(directory / resolved, error)) continue;
    resolved = readLinkFile((directory / resolved).concat(kLinkFileSuffix));
    if (resolved.empty()) return std::nullopt;
  }
  resolved = resolveWithin(directory, directory / resolved);
  if (resolved.empty() || !is_regular_file(directory / resolved, error)) return std::nullopt;
  return directory / resolved;
}

void createOutputLink(const Path& directory, const Path& name, const Path& target) {
  const Path parent = name.has_parent_path() ? name.parent_path() : ".";
  makeDirectory(directory);
  // A relative target would have a different meaning if a parent of the link were itself a link.
  if (!isContainedName(name) || !isContainedName(target) ||
      resolveWithin(directory, directory / parent) != parent) {
    throw InputError("the symbolic link '{}' to '{}' is not within the output directory",
                     name.string(), target.string());
  }
  makeDirectory(directory / parent);
  std::error_code error;
  std::filesystem::remove(directory / name, error);
  create_symlink(target.lexically_relative(parent), directory / name, error);
  if (error) {
    throw InputError("cannot create the symbolic link {}: {}", (directory / name).string(),
                     error.message());
  }
}

}  // namespace lockstep
