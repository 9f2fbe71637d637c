# The contents of `cmake --install`, the .deb and the wheel. Programs locate each other and the
# modules relative to their own path, so the installation is relocatable.

set(programs lockstep lockstep-pod lockstep-worker)
set(modules cpu-x86-64-v3 cpu-x86-64-v4)

# The compiler's runtime libraries are newer than the system's, so they are bundled. A wheel bundles
# every library except those of glibc.
set(excluded_libraries "^/(usr/)?lib(64|/x86_64-linux-gnu)/")
if(SKBUILD)
  set(excluded_libraries "/(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv))\\.so")
endif()
set_target_properties(${programs} PROPERTIES INSTALL_RPATH $ORIGIN/../lib/lockstep/bundled)
set_target_properties(${modules} PROPERTIES INSTALL_RPATH $ORIGIN/bundled)
set_target_properties(library python PROPERTIES INSTALL_RPATH $ORIGIN/lockstep/bundled)
if(TARGET cuda)
  set(cuda_directories ${NCCL_LIBRARY} ${CUDNN_LIBRARY})
  list(TRANSFORM cuda_directories REPLACE "/[^/]*$" "")
  set_target_properties(cuda PROPERTIES
                        INSTALL_RPATH "${CUDAToolkit_LIBRARY_DIR};${cuda_directories}")
endif()
# Otherwise CMake pads the RPATH in the build tree with empty entries, and the dynamic loader
# searches the working directory for each of them.
foreach(target ${programs} ${modules} library python mpi cuda)
  if(TARGET ${target})
    set_target_properties(${target} PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
  endif()
endforeach()

install(TARGETS ${programs} RUNTIME_DEPENDENCY_SET dependencies DESTINATION bin)
install(TARGETS ${modules} RUNTIME_DEPENDENCY_SET dependencies DESTINATION lib/lockstep)
install(RUNTIME_DEPENDENCY_SET dependencies POST_EXCLUDE_REGEXES ${excluded_libraries}
        DESTINATION lib/lockstep/bundled)
foreach(module mpi cuda)
  if(TARGET ${module})
    install(TARGETS ${module} DESTINATION lib/lockstep)
  endif()
endforeach()

if(SKBUILD)
  install(TARGETS python DESTINATION lib)
  return()
endif()

install(TARGETS library EXPORT lockstep DESTINATION lib)
install(DIRECTORY runtime/library/include/lockstep DESTINATION include)
install(EXPORT lockstep NAMESPACE lockstep:: FILE lockstep-config.cmake
        DESTINATION lib/cmake/lockstep)
install(FILES service/cli/completion.bash RENAME lockstep
        DESTINATION share/bash-completion/completions)
install(DIRECTORY docs examples DESTINATION share/doc/lockstep PATTERN distilgpt2 EXCLUDE)
install(FILES README.md CHANGELOG.md LICENSE DESTINATION share/doc/lockstep)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_NAME lockstep)
set(CPACK_PACKAGE_CONTACT "The Lockstep developers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Elastic, fault-tolerant, data-parallel training")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "dataset-fashion-mnist, fortunes, openmpi-bin")
include(CPack)
