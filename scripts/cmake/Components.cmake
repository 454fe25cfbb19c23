# Settings and helpers that every component shares.

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

# The build tree has the layout of an installation, so programs find their parts in one way.
set(DDPRUN_LIBEXEC libexec/ddprun)
set(DDPRUN_LIB lib/ddprun)
# pip unpacks a wheel's data folder at the root of the environment.
if(SKBUILD)
  set(DDPRUN_ROOT "${SKBUILD_DATA_DIR}/")
endif()

find_program(DDPRUN_CCACHE ccache)
if(DDPRUN_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With this, a checkout in another place finds the same objects.
  set(CMAKE_CXX_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${DDPRUN_CCACHE}")
endif()

# Only the CPU back end gains from -O3. The rest would just be larger, and slower to build.
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

add_library(ddprun_settings INTERFACE)
target_compile_features(ddprun_settings INTERFACE cxx_std_20)
set(warnings -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(DDPRUN_WERROR)
  list(APPEND warnings -Werror)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # g++ 12 raises these inside its own std::string and std::optional.
  list(APPEND warnings -Wno-restrict -Wno-maybe-uninitialized)
elseif(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  # clang raises this inside libstdc++ 12's std::stable_sort.
  list(APPEND warnings -Wno-deprecated-declarations)
endif()
target_compile_options(ddprun_settings INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
# Nobody replaces our functions at run time, so they may be inlined and dropped as in a program.
target_compile_options(ddprun_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition;-ffunction-sections;-fdata-sections>")
if(DDPRUN_SANITIZE)
  set(sanitizers -fsanitize=${DDPRUN_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  if(DDPRUN_SANITIZE STREQUAL thread AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # g++ raises this for Asio's fences.
    list(APPEND sanitizers -Wno-tsan)
  endif()
  target_compile_options(ddprun_settings INTERFACE ${sanitizers})
  target_link_options(ddprun_settings INTERFACE ${sanitizers})
  target_compile_definitions(ddprun_settings INTERFACE _GLIBCXX_ASSERTIONS)
else()
  # A sanitizer's own symbols come from the program that loads a module.
  set(DDPRUN_NO_UNDEFINED LINKER:--no-undefined)
endif()

if(DDPRUN_SELF_CONTAINED)
  set(DDPRUN_FMT fmt::fmt-header-only)
else()
  set(DDPRUN_FMT fmt::fmt)
endif()

# Lets TARGET and its dependents include the headers under FOLDER, and no others. The source root
# is on no include path, so an include that runs against the dependencies does not compile.
function(ddprun_expose_headers target folder)
  set(scope PUBLIC)
  if(ARGN)
    set(scope ${ARGN})
  endif()
  set(root "${PROJECT_BINARY_DIR}/include/${target}")
  cmake_path(GET folder PARENT_PATH parent)
  file(MAKE_DIRECTORY "${root}/${parent}")
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${folder}" "${root}/${folder}" SYMBOLIC)
  target_include_directories(${target} ${scope} "${root}")
  target_link_libraries(${target} ${scope} ddprun_settings)
endfunction()

# Sources are compiled together, since most of the time goes to headers. Private names must
# therefore differ within a target. Asio keeps to a unit of its own.
function(ddprun_unify directory)
  get_directory_property(targets DIRECTORY "${directory}" BUILDSYSTEM_TARGETS)
  foreach(target ${targets})
    set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
    get_target_property(sources ${target} SOURCES)
    foreach(source ${sources})
      cmake_path(GET source PARENT_PATH folder)
      set(group all)
      if(DDPRUN_UNIT STREQUAL "folder" OR folder STREQUAL net)
        string(MAKE_C_IDENTIFIER "in_${folder}" group)
      endif()
      set_source_files_properties("${directory}/${source}" DIRECTORY "${directory}" PROPERTIES UNITY_GROUP ${group})
    endforeach()
  endforeach()
  get_directory_property(children DIRECTORY "${directory}" SUBDIRECTORIES)
  foreach(child ${children})
    ddprun_unify("${child}")
  endforeach()
endfunction()

function(ddprun_leave_out what why)
  set_property(GLOBAL APPEND_STRING PROPERTY DDPRUN_LEFT_OUT "Left out: ${what}, because ${why}.\n")
endfunction()

# scripts/build repeats the file's text after the compiler's output, where it is seen.
function(ddprun_report_left_out)
  get_property(text GLOBAL PROPERTY DDPRUN_LEFT_OUT)
  file(WRITE "${PROJECT_BINARY_DIR}/left-out.txt" "${text}")
  if(text)
    message(STATUS "${text}")
  endif()
endfunction()
