# Builds the CUDA module's own sources, without NCCL, against a CPU emulation of CUDA, cuBLASLt and
# cuDNN. The build directory's emulated/ holds copies of the programs that load this module.
set(headers ${CMAKE_CURRENT_BINARY_DIR}/headers)
foreach(header cub/device/device_radix_sort.cuh cuda/ptx)
  file(CONFIGURE OUTPUT ${headers}/${header} CONTENT "")
endforeach()

set(sources device/cuda/cuda_device.cpp ops/cuda/cublaslt_gemm.cpp ops/cuda/cuda_ops.cpp
            ops/cuda/module.cpp)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/runtime/)
add_library(emulated-module MODULE cublaslt.cpp cuda_runtime.cpp cudnn_graphs.cpp
            device_runtime.cpp kernels.cpp ${sources})
set_source_files_properties(device_runtime.cpp kernels.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(emulated-module PRIVATE ${headers} ..)
target_include_directories(emulated-module SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(emulated-module PRIVATE -ffp-contract=off -fno-strict-aliasing
                       -Wno-unknown-pragmas)
# A misaligned vector access faults on a GPU, and so it must here.
set_source_files_properties(kernels.cpp PROPERTIES
                            COMPILE_OPTIONS "-fsanitize=alignment;-fsanitize-trap=alignment")
target_link_libraries(emulated-module PRIVATE lockstep_ops)
lockstep_add_installation(emulated emulated-module unit-tests)

add_test(NAME EmulatedGpu COMMAND ${PROJECT_BINARY_DIR}/emulated/bin/unit-tests
         --gtest_filter=GpuOpsTest.*:AcceleratorTest.*:Datasets.*)
set_tests_properties(EmulatedGpu PROPERTIES ENVIRONMENT LOCKSTEP_TEST_DEVICE=cuda COST 100)
