# The CUDA device, its ops and NCCL, as a module that only a job with `device: cuda` loads.
file(GLOB sources CONFIGURE_DEPENDS *.cpp *.cu ../../device/cuda/*.cpp ../../device/cuda/*.cu)
add_library(cuda MODULE ${sources})
set_target_properties(cuda PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden
                      CUDA_ARCHITECTURES "${LOCKSTEP_CUDA_ARCHITECTURES}")
target_compile_options(cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--extended-lambda
                       --expt-relaxed-constexpr -Xcompiler=-Wall,-fvisibility=hidden>)
# Without FMA contraction, the optimizer's results are bitwise identical to those on the CPU.
set_source_files_properties(optimizer.cu PROPERTIES COMPILE_OPTIONS --fmad=false)
# cudnn-frontend takes minutes to compile with optimization, and a graph replay does not call it.
set_source_files_properties(cudnn_graphs.cpp PROPERTIES COMPILE_OPTIONS -O0
                            SKIP_UNITY_BUILD_INCLUSION ON)
file(GLOB kernels CONFIGURE_DEPENDS *.cu ../../device/cuda/*.cu)
set_source_files_properties(${kernels} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(cuda PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
target_include_directories(cuda SYSTEM PRIVATE ${NCCL_INCLUDE_DIR} ${CUDNN_INCLUDE_DIR}
                           ${CUDNN_FRONTEND_INCLUDE_DIR})
target_link_options(cuda PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                    ${no_undefined_flag})
target_link_libraries(cuda PRIVATE lockstep_ops CUDA::cudart_static CUDA::cublasLt CUDA::nvrtc
                      ${NCCL_LIBRARY} ${CUDNN_LIBRARY})
add_dependencies(lockstep-worker cuda)
