#pragma once

#include "api/rest.h"

namespace lockstep {

// Returns the metrics of the `lockstep serve` process and of each job, in the Prometheus text
// format.
http::Response renderServiceMetrics(JobTable& jobs, const ArtifactStore& artifacts, RestApi& api);

}  // namespace lockstep
