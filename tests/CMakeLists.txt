find_package(GTest REQUIRED)
find_package(rapidcheck REQUIRED)
include(GoogleTest)

# Tests take longer to optimize than to run.
add_compile_options(-O1)

# Test programs link lockstep_support: the test helpers, and every library of the product.
get_directory_property(runtime_targets DIRECTORY ../runtime BUILDSYSTEM_TARGETS)
get_directory_property(service_targets DIRECTORY ../service BUILDSYSTEM_TARGETS)
set(libraries ${runtime_targets} ${service_targets})
list(FILTER libraries INCLUDE REGEX "^lockstep_")
lockstep_add_library(fake_gpu USES collective)
lockstep_add_library(support USES fake_gpu)
target_link_libraries(lockstep_support PUBLIC ${libraries} GTest::gmock rapidcheck)
add_dependencies(lockstep_support cpu-x86-64-v3 cpu-x86-64-v4 mpi)

# Copies the programs, and any in ARGN, into an installation whose GPU module is `module`. Symbolic
# links would not work, because a program locates its modules relative to its real path.
function(lockstep_add_installation directory module)
  set(root ${PROJECT_BINARY_DIR}/${directory})
  set(programs lockstep lockstep-pod lockstep-worker ${ARGN})
  list(TRANSFORM programs REPLACE ".+" "$<TARGET_FILE:\\0>" OUTPUT_VARIABLE files)
  set_target_properties(${module} PROPERTIES PREFIX "" OUTPUT_NAME cuda
                        LIBRARY_OUTPUT_DIRECTORY ${root}/lib/lockstep)
  add_custom_target(${directory}-installation ALL
    COMMAND ${CMAKE_COMMAND} -E make_directory ${root}/bin
    COMMAND ${CMAKE_COMMAND} -E copy_if_newer ${files} ${root}/bin
    COMMAND ${CMAKE_COMMAND} -E copy_if_newer $<TARGET_FILE:cpu-x86-64-v3>
            $<TARGET_FILE:cpu-x86-64-v4> $<TARGET_FILE:mpi> ${root}/lib/lockstep)
  add_dependencies(${directory}-installation ${programs} ${module})
endfunction()

add_library(fake-gpu-module MODULE fake_gpu/main.cpp)
target_link_libraries(fake-gpu-module PRIVATE lockstep_fake_gpu)
lockstep_add_installation(fake fake-gpu-module)

# Builds one test program from all the sources in a directory.
function(lockstep_add_tests directory)
  file(GLOB sources CONFIGURE_DEPENDS ${directory}/*.cpp)
  add_executable(${directory}-tests ${sources} support/main.cpp)
  target_link_libraries(${directory}-tests PRIVATE lockstep_support ${ARGN})
  gtest_discover_tests(${directory}-tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
                       NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
endfunction()

lockstep_add_tests(unit PkgConfig::deflate)
set_source_files_properties(unit/parsers_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_DEFINITIONS LOCKSTEP_FUZZ_INPUTS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/inputs")
set_source_files_properties(unit/stored_record_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_DEFINITIONS LOCKSTEP_STORED_SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/unit/stored")
add_library(fuzz-entry OBJECT fuzz/main.cpp)
target_link_libraries(fuzz-entry PUBLIC lockstep_support)
if(CMAKE_CXX_FLAGS_RELEASE MATCHES fuzzer)
  add_executable(fuzz-parsers)
  target_link_libraries(fuzz-parsers PRIVATE fuzz-entry -fsanitize=fuzzer)
endif()
if(LOCKSTEP_HAS_CUDA)
  add_subdirectory(emulated)
endif()

file(GLOB simulation CONFIGURE_DEPENDS simulation/*.cpp)
add_executable(lockstep-simulation ${simulation})
target_include_directories(lockstep-simulation PRIVATE .)
target_link_libraries(lockstep-simulation PRIVATE lockstep_elastic lockstep_core)
add_test(NAME Simulation COMMAND lockstep-simulation 0 2000)
