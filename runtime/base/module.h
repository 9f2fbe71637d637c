#pragma once

#include <string_view>

// Modules are the shared objects in lib/lockstep/. They are loaded on demand and never unloaded.
namespace lockstep {

bool hasModule(std::string_view file);

// Loads the module `file` and returns its symbol `name`. Throws InputError if either step fails.
void* loadModuleSymbol(std::string_view file, const char* name);

template <typename Function>
Function* loadModuleFunction(std::string_view file, const char* name) {
  return reinterpret_cast<Function*>(loadModuleSymbol(file, name));
}

}  // namespace lockstep
