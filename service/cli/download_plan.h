#pragma once

#include <map>
#include <string>
#include <vector>

#include "protocol/json.h"

namespace lockstep {

struct DownloadPlan {
  // The symbolic links come last, so that no file is written through one.
  std::vector<std::string> names;
  std::map<std::string, std::string> linkTargets;  // The keys are those `names` that are links.
};

// `listing` is the response of GET /v1/jobs/NAME/files. Each of `requestedNames` is a file or a
// directory. If there are none, the plan has all files except Lockstep's checkpoints, and the links
// to them. Logs each link that it skips.
DownloadPlan planDownload(const Json& listing, const std::vector<std::string>& requestedNames);

}  // namespace lockstep
