# Sanitizer builds omit both linker flags: the sanitizer's runtime is in the executable, so shared
# libraries leave its symbols undefined, and it must intercept their operator new and delete.
if(NOT CMAKE_CXX_FLAGS_RELEASE MATCHES sanitize)
  set(no_undefined_flag -Wl,--no-undefined)
  set(static_stdlib_flag -static-libstdc++)
endif()

# Makes the static library lockstep_DIRECTORY. USES names the directories that it may include, which
# scripts/check_dependencies.py enforces, and LIBRARIES its private external libraries. A main.cpp
# is left to lockstep_add_program, and the cpu/ and cuda/ subdirectories to their modules.
function(lockstep_add_library directory)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "USES;LIBRARIES")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${directory}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/main\\.cpp$|/(device|ops)/(cpu|cuda)/[^/]*$")
  list(TRANSFORM arg_USES PREPEND lockstep_)
  if(NOT sources)
    add_library(lockstep_${directory} INTERFACE)
    target_link_libraries(lockstep_${directory} INTERFACE ${arg_USES})
    return()
  endif()
  add_library(lockstep_${directory} STATIC ${sources})
  target_include_directories(lockstep_${directory} PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(lockstep_${directory} PUBLIC ${arg_USES} PRIVATE ${arg_LIBRARIES})
endfunction()

function(lockstep_add_program name directory)
  add_executable(${name} ${directory}/main.cpp)
  target_link_libraries(${name} PRIVATE lockstep_${directory} ${ARGN})
endfunction()

# Makes lib/libNAME.so of a directory. It exports only what the directory's exports.map names.
function(lockstep_add_shared_library directory name)
  add_library(${directory} SHARED $<TARGET_OBJECTS:lockstep_${directory}>)
  target_link_libraries(${directory} PRIVATE lockstep_${directory})
  target_link_options(${directory} PRIVATE ${no_undefined_flag}
                      -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/${directory}/exports.map)
  set_target_properties(${directory} PROPERTIES OUTPUT_NAME ${name} LINKER_LANGUAGE CXX
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
endfunction()

# Gives a target the header "embedded/NAME.inc": the text of a file, as one string literal.
function(lockstep_embed target file)
  cmake_path(GET file FILENAME name)
  file(READ ${file} text)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/embedded/${name}.inc
       CONTENT "R\"embedded(@text@)embedded\"" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR}/generated)
endfunction()
