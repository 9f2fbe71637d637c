#include "local/inherited_environment.h"

#include <fnmatch.h>

#include <algorithm>
#include <ranges>

namespace lockstep {
namespace {

// Each list holds comma-separated glob patterns.
constexpr std::string_view kInheritedPatterns =
    "PATH,*_PATH,CPATH,*_HOME,*_ROOT,*_CACHE,*_CACHE_DIR,*_OFFLINE,*_THREADS,HOME,USER,LOGNAME,"
    "SHELL,"
    "TERM,TZ,TMPDIR,LANG,LANGUAGE,LC_*,XDG_*,CC,CXX,LD_*,MALLOC_*,*SAN_OPTIONS,SSL_CERT_*,*_CA_"
    "BUNDLE,"
    "PYTHON*,VIRTUAL_ENV,CONDA_PREFIX,CONDA_DEFAULT_ENV,CONDA_EXE,"
    "CUDA_*,CUBLAS*,CUDNN_*,NVIDIA_*,NCCL_*,GLOO_*,UCX_*,FI_*,HIP_*,ROCR_*,HSA_*,"
    "TORCH*,PYTORCH_*,TRITON_*,OMP_*,GOMP_*,KMP_*,MKL_*,OPENBLAS_*,DNNL_*,ONEDNN_*,OMPI_MCA_*,"
    "LOCKSTEP_SHARE_GPUS,LOCKSTEP_FAKE_GPU_*";
// These are withheld even if they match kInheritedPatterns.
constexpr std::string_view kCredentialPatterns =
    "*TOKEN*,*SECRET*,*PASSW*,*CREDENTIAL*,*_KEY,*_KEY_*,*APIKEY*,*AUTH*,AWS_*";
constexpr std::string_view kProxyPatterns = "*_proxy,*_PROXY";

bool matchesAnyPattern(std::string_view patterns, const std::string& name) {
  return std::ranges::any_of(patterns | std::views::split(','), [&](const auto& pattern) {
    return fnmatch(std::string(std::from_range, pattern).c_str(), name.c_str(), 0) == 0;
  });
}

bool isSafeToInherit(const std::string& name, const std::string& value) {
  // A proxy's URL may contain a password.
  if (matchesAnyPattern(kProxyPatterns, name)) return !value.contains('@');
  return matchesAnyPattern(kInheritedPatterns, name) &&
         !matchesAnyPattern(kCredentialPatterns, name);
}

}  // namespace

Environment selectInheritedEnvironment(bool isService) {
  const std::string requestedPatterns = isService ? getEnvOr("LOCKSTEP_INHERIT_ENV", "") : "*";
  Environment variables = getEnvironment();
  std::erase_if(variables, [&](const auto& variable) {
    const auto& [name, value] = variable;
    return !matchesAnyPattern(requestedPatterns, name) && !isSafeToInherit(name, value);
  });
  variables.erase("LOCKSTEP_TOKEN");
  return variables;
}

}  // namespace lockstep
