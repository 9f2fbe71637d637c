#include "cli/download_plan.h"

#include <ranges>
#include <set>

#include "base/file.h"
#include "base/log.h"

namespace lockstep {
namespace {

using NameSet = std::set<std::string>;

// Returns the names at any depth below `directory`.
auto findDescendants(const NameSet& names, const std::string& directory) {
  constexpr char kAfterSlash = '/' + 1;
  return std::ranges::subrange(names.lower_bound(directory + '/'),
                               names.lower_bound(directory + kAfterSlash));
}

DownloadPlan planFullDownload(const Json& listing) {
  NameSet files;
  for (const Json& item : listing.at("items")) {
    const std::string name = item.at("name");
    // The full name pattern is matched, because a command job may have its own checkpoints/
    // directory.
    const bool isCheckpoint =
        name.starts_with("checkpoints/step-") && name.contains("-generation-");
    if (!isCheckpoint && !item.value("viaLink", false)) files.insert(name);
  }
  DownloadPlan plan{.names = {files.begin(), files.end()}};
  for (const Json& link : listing.value("links", Json::array())) {
    const std::string name = link.at("name");
    const std::string target = link.value("target", "");
    if (target.empty()) {
      logLine("Skipped {}, a symbolic link that leaves the output directory.", name);
    } else if (!files.contains(target) && findDescendants(files, target).empty()) {
      logLine("Skipped {}, a symbolic link to {}, which is not among the results.", name, target);
    } else {
      plan.names.push_back(name);
      plan.linkTargets[name] = target;
    }
  }
  return plan;
}

// Replaces each component of `name` that is a symbolic link by its target.
std::string resolveLinks(const Json& listing, const Path& name) {
  const Json links = listing.value("links", Json::array());
  Path resolved;
  for (const Path& component : name) {
    resolved /= component;
    for (const Json& link : links) {
      if (link.at("name") != resolved.string()) continue;
      resolved = link.value("target", resolved.string());
      break;
    }
  }
  return resolved;
}

}  // namespace

DownloadPlan planDownload(const Json& listing, const std::vector<std::string>& requestedNames) {
  if (requestedNames.empty()) return planFullDownload(listing);
  NameSet files;
  for (const Json& item : listing.at("items")) files.insert(item.at("name").get<std::string>());
  DownloadPlan plan;
  for (std::string name : requestedNames) {
    while (name.size() > 1 && name.ends_with('/')) name.pop_back();
    const std::string resolved = resolveLinks(listing, name);
    const auto descendants = findDescendants(files, resolved);
    if (descendants.empty()) plan.names.push_back(name);
    for (const std::string& file : descendants) {
      plan.names.push_back(name + file.substr(resolved.size()));
    }
  }
  return plan;
}

}  // namespace lockstep
