#pragma once

#include <optional>

#include "protocol/directory.h"

// Symbolic links within an output directory. A pod uploads a link as a link file: a regular file
// that has the link's name plus kLinkFileSuffix, and contains the target. The Lockstep server
// therefore never creates a link on behalf of a pod.

namespace lockstep {

constexpr const char* kLinkFileSuffix = ".lockstep-symlink";

struct OutputListing {
  FileListing files;
  // Maps each link to its target. Both are relative to the output directory. The target is empty if
  // it is outside that directory.
  std::map<std::string, std::string> links;
};

// Lists the files and links at any depth. A link file is listed as the link that it represents.
OutputListing listFilesAndLinks(const Path& directory);

// Returns the regular file that `name` denotes, following the links that stay within `directory`.
std::optional<Path> resolveOutputFile(const Path& directory, const std::string& name);

// Creates a relative link in `directory`, replacing a file or a link of that name. Throws
// InputError if `name` or `target` is outside the directory.
void createOutputLink(const Path& directory, const Path& name, const Path& target);

}  // namespace lockstep
