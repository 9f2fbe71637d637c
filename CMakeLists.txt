cmake_minimum_required(VERSION 4.4)
set(CMAKE_CXX_FLAGS_RELEASE "-O2" CACHE STRING "Assertions stay on; the kernels add -O3.")
project(Lockstep VERSION 0.1.0 LANGUAGES CXX)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "Lockstep needs GCC 16; scripts/run fetches it into build/toolchain/bin")
endif()

option(LOCKSTEP_TESTS "Build the tests" OFF)

set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Programs find each other, and the kernel modules, relative to their own path.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/lockstep)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(flags -Wall -Wextra -Wshadow -Wno-missing-field-initializers
          $<IF:$<CXX_COMPILER_ID:GNU>,-Wno-subobject-linkage,-Wno-pass-failed>
          -fno-semantic-interposition)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
# DT_RPATH, unlike DT_RUNPATH, also applies to transitive dependencies.
add_link_options(-Wl,--as-needed,--disable-new-dtags)

include(cmake/Cuda.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

add_subdirectory(runtime)
add_subdirectory(service)
include(cmake/Install.cmake)
if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
