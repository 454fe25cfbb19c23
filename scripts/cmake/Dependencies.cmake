# Finds the libraries that every build needs, and names all that are missing in one message.

find_package(Threads REQUIRED)

# conda-forge's compiler brings no plain `ar`, and CMake would notice only at the first link.
if(NOT CMAKE_AR)
  set(CMAKE_AR "${CMAKE_CXX_COMPILER_AR}")
endif()

macro(ddprun_require name version debian_package conda_package)
  if(NOT ${name}_HEADERS)
    find_package(${name} ${version} CONFIG QUIET)
  endif()
  if(NOT ${name}_FOUND AND NOT ${name}_HEADERS)
    list(APPEND missing "${name} ${version}")
    string(APPEND debian_packages " ${debian_package}")
    string(APPEND conda_packages " ${conda_package}")
  endif()
endmacro()

ddprun_require(Boost 1.81 libboost-dev libboost-devel)
ddprun_require(CLI11 2.1 libcli11-dev cli11)
ddprun_require(fmt 9 libfmt-dev fmt)
ddprun_require(nlohmann_json 3.11 nlohmann-json3-dev nlohmann_json)
find_path(xxHash_HEADERS xxhash.h)
ddprun_require(xxHash 0.8 libxxhash-dev xxhash)
# The library itself is loaded when a job has a key.
find_path(OpenSSL_HEADERS openssl/ssl.h HINTS "${DDPRUN_BUNDLED_OPENSSL}/include")
ddprun_require(OpenSSL 1.1.1 libssl-dev openssl)

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  # Such a system's libraries are too old as well. The leading space keeps CMake from wrapping the line.
  message(FATAL_ERROR " g++ ${CMAKE_CXX_COMPILER_VERSION} is too old for ddprun; install a ddprun wheel, or try again after: "
                      "conda create -n ddprun -c conda-forge python pip cxx-compiler cmake ninja libboost-devel "
                      "cli11 nlohmann_json fmt xxhash openssl zlib && conda activate ddprun")
endif()

if(missing)
  list(JOIN missing ", " missing)
  string(REPLACE libboost-dev "libboost-dev (libboost1.81-dev on Debian 12)" debian_packages "${debian_packages}")
  message(FATAL_ERROR "ddprun needs these, or newer: ${missing}. Install them with one of\n"
                      "  apt-get install${debian_packages}\n"
                      "  conda install -c conda-forge${conda_packages}")
endif()
