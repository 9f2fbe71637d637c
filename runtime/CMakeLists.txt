lockstep_add_library(base LIBRARIES PkgConfig::xxhash ${CMAKE_DL_LIBS})
target_link_libraries(lockstep_base PUBLIC fmt::fmt Threads::Threads nlohmann_json::nlohmann_json)

lockstep_add_library(http USES base LIBRARIES PkgConfig::httplib PkgConfig::openssl)
lockstep_add_library(spec USES base LIBRARIES yaml-cpp)
lockstep_embed(lockstep_spec ${CMAKE_CURRENT_SOURCE_DIR}/spec/training-job.schema.json)
lockstep_add_library(protocol USES spec)
lockstep_add_library(telemetry USES base LIBRARIES PkgConfig::prometheus)
lockstep_add_library(formats USES base
                     LIBRARIES PkgConfig::deflate PkgConfig::utf8proc ZLIB::ZLIB Eigen3::Eigen)
lockstep_add_library(coordinator_client USES protocol http)
lockstep_add_library(tensor USES base)
lockstep_add_library(device USES tensor)
lockstep_add_library(ops USES device)

lockstep_add_library(collective USES device telemetry LIBRARIES ${GLOO_LIBRARY})

lockstep_add_library(nn USES ops formats)
lockstep_add_library(models USES nn)
lockstep_add_library(optim USES ops formats)
lockstep_add_library(data USES ops formats)
lockstep_add_library(checkpoint USES device formats)
lockstep_add_library(reducer USES collective ops spec)
lockstep_add_library(elastic USES collective coordinator_client)
lockstep_add_library(strategies USES elastic reducer checkpoint)
lockstep_add_library(train USES strategies models optim data LIBRARIES stdc++exp)
lockstep_add_library(pod USES coordinator_client telemetry)

lockstep_add_library(library USES elastic nn optim data)
target_include_directories(lockstep_library PUBLIC library/include)
lockstep_add_library(python USES strategies data)
# These libraries have loops over all parameters, which must be vectorized.
foreach(directory reducer strategies library python)
  target_compile_options(lockstep_${directory} PRIVATE -O3 -fno-math-errno -fno-trapping-math)
endforeach()

lockstep_add_shared_library(library lockstep)
target_compile_features(library INTERFACE cxx_std_23)
target_include_directories(library INTERFACE $<INSTALL_INTERFACE:include>)
set_target_properties(library PROPERTIES EXPORT_NAME lockstep SOVERSION 0)
# The Python binding links libstdc++ statically, because Python may have loaded an older version.
lockstep_add_shared_library(python lockstep-python)
target_link_options(python PRIVATE ${static_stdlib_flag})

# build/python has the wheel's layout, for use in PYTHONPATH.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/python/lockstep/native)
file(GLOB package CONFIGURE_DEPENDS python/lockstep/*)
foreach(entry ${package} ${PROJECT_BINARY_DIR}/bin ${PROJECT_BINARY_DIR}/lib)
  cmake_path(GET entry FILENAME name)
  string(REGEX REPLACE "^(bin|lib)$" "native/\\1" name ${name})
  file(CREATE_LINK ${entry} ${PROJECT_BINARY_DIR}/python/lockstep/${name} SYMBOLIC)
endforeach()

lockstep_add_program(lockstep-worker train)
lockstep_add_program(lockstep-pod pod)

add_subdirectory(ops/cpu)

if(mpi_FOUND)
  add_library(mpi MODULE mpi/module.cpp)
  set_target_properties(mpi PROPERTIES PREFIX "")
  target_compile_definitions(mpi PRIVATE OMPI_SKIP_MPICXX)
  target_link_libraries(mpi PRIVATE lockstep_base PkgConfig::mpi)
  add_dependencies(lockstep-worker mpi)
endif()

if(LOCKSTEP_HAS_CUDA)
  add_subdirectory(ops/cuda)
endif()
