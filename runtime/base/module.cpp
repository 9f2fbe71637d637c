#include "base/module.h"

#include <dlfcn.h>

#include "base/error.h"
#include "base/file.h"

namespace lockstep {

bool hasModule(std::string_view file) {
  return std::filesystem::exists(getInstalledPath("lib/lockstep") / file);
}

void* loadModuleSymbol(std::string_view file, const char* name) {
  void* module = dlopen((getInstalledPath("lib/lockstep") / file).c_str(), RTLD_LAZY | RTLD_LOCAL);
  void* symbol = module == nullptr ? nullptr : dlsym(module, name);
  if (symbol == nullptr) throw InputError("cannot load {}: {}", file, dlerror());
  return symbol;
}

}  // namespace lockstep
