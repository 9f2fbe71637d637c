#include "api/job_store.h"

#include "protocol/json.h"

namespace lockstep {

Json makeResource(const Manifest& manifest, const std::string& uid, const JobStatus& status) {
  Json resource = manifest.document();
  resource["metadata"]["namespace"] = manifest.namespaceName();
  resource["metadata"]["uid"] = uid;
  resource["status"] = status;
  return resource;
}

}  // namespace lockstep
