# The CPU device and its ops, as one module per instruction set. A module links libstdc++
# statically, because Python may have loaded an older one, and so it links none of Lockstep's
# static libraries.
file(GLOB sources CONFIGURE_DEPENDS *.cpp ../../device/cpu/*.cpp)
# Without FMA contraction, the optimizer's results are bitwise identical in every module.
set_source_files_properties(optimizer.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off
                            SKIP_UNITY_BUILD_INCLUSION ON)
foreach(level x86-64-v3 x86-64-v4)
  add_library(cpu-${level} MODULE ${sources} ../blockwise_attention.cpp)
  set_target_properties(cpu-${level} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden)
  target_include_directories(cpu-${level} PRIVATE ../..)
  target_compile_definitions(cpu-${level} PRIVATE EIGEN_NO_DEBUG)
  target_compile_options(cpu-${level} PRIVATE -O3 -march=${level} -mprefer-vector-width=512
                         -fno-math-errno -fno-trapping-math -ffp-contract=fast
                         -Wno-uninitialized -Wno-ignored-attributes
                         $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  target_link_options(cpu-${level} PRIVATE ${static_stdlib_flag}
                      -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
  target_link_libraries(cpu-${level} PRIVATE Eigen3::Eigen OpenMP::OpenMP_CXX ${DNNL_LIBRARY})
  add_dependencies(lockstep-worker cpu-${level})
endforeach()
