# Sets LOCKSTEP_HAS_CUDA if this machine can build the GPU module. It needs no GPU for that.
option(LOCKSTEP_CUDA "Build the GPU module, if nvcc, cuDNN and NCCL are found" ON)
set(LOCKSTEP_CUDA_ARCHITECTURES "80-real;90-real;100" CACHE STRING
    "GPU architectures in CUDA_ARCHITECTURES syntax; those without -real also get PTX")

if(NOT LOCKSTEP_CUDA)
  return()
endif()
find_package(CUDAToolkit 13.0 QUIET)
if(NOT CUDAToolkit_FOUND)
  return()
endif()
foreach(library NCCL cuDNN)
  string(TOUPPER ${library} upper)
  string(TOLOWER ${library} lower)
  find_path(${upper}_INCLUDE_DIR ${lower}.h HINTS $ENV{CUDAToolkit_ROOT}
            ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
  find_library(${upper}_LIBRARY ${lower} HINTS ${${upper}_INCLUDE_DIR}/../lib)
  if(NOT ${upper}_INCLUDE_DIR OR NOT ${upper}_LIBRARY)
    message(WARNING "Found CUDA but not ${library}, so this build cannot use GPUs")
    return()
  endif()
endforeach()
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h
          HINTS ${PROJECT_SOURCE_DIR}/build/cudnn-frontend/include)
if(NOT CUDNN_FRONTEND_INCLUDE_DIR)
  message(WARNING "Found CUDA but not cudnn-frontend, so this build cannot use GPUs; "
                  "scripts/run fetches it")
  return()
endif()

# nvcc 13.0 cannot read the headers of GCC 16, and stops at C++20. So the .cu files are compiled
# with an older GCC, and they and the headers that they include keep to that standard.
find_program(CMAKE_CUDA_HOST_COMPILER NAMES g++-15 g++-14 g++-13 g++-12 ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_EXTENSIONS OFF)
enable_language(CUDA)
# Otherwise the linker would find the older GCC's libstdc++ first.
list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX /gcc/)
set(LOCKSTEP_HAS_CUDA ON)
