find_package(Catch2 CONFIG REQUIRED)

# Debian has Catch2 v2 and conda-forge has v3.
if(Catch2_VERSION VERSION_GREATER_EQUAL 3)
  add_library(ddprun_catch INTERFACE)
  target_link_libraries(ddprun_catch INTERFACE Catch2::Catch2WithMain)
else()
  file(CONFIGURE OUTPUT catch_main.cc CONTENT "#define CATCH_CONFIG_MAIN\n#include <catch2/catch.hpp>\n")
  add_library(ddprun_catch STATIC "${CMAKE_CURRENT_BINARY_DIR}/catch_main.cc")
  target_compile_options(ddprun_catch PRIVATE -O0)
  target_link_libraries(ddprun_catch PUBLIC Catch2::Catch2 ddprun_settings)
endif()

function(ddprun_add_test name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE .)
  target_link_libraries(${name} PRIVATE ddprun_launcher ddprun_catch nlohmann_json::nlohmann_json)
  target_compile_definitions(${name} PRIVATE _GLIBCXX_ASSERTIONS)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

ddprun_add_test(unit_tests
  unit/amd_test.cpp
  unit/check_test.cpp
  unit/options_test.cpp
  unit/launch_controller_test.cpp
  unit/coordinator_test.cpp
  unit/devices_test.cpp
  unit/snapshots_test.cpp
  unit/evidence_test.cpp
  unit/health_test.cpp
  unit/history_test.cpp
  unit/host_test.cpp
  unit/live_lines_test.cpp
  unit/lifecycle_test.cpp
  unit/listener_test.cpp
  unit/output_test.cpp
  unit/pmi_test.cpp
  unit/protocol_test.cpp
  unit/ras_test.cpp
  unit/recovery_test.cpp
  unit/schedulers_test.cpp
  unit/site_test.cpp
  unit/stall_test.cpp
  unit/store_test.cpp
  unit/takeover_test.cpp
  unit/verdict_test.cpp
  unit/wait_graph_test.cpp
  unit/watch_test.cpp)
# These spend their time in the compiler, not in the run.
target_compile_options(unit_tests PRIVATE -O0)

ddprun_add_test(simulation
  simulation/cluster.cpp
  simulation/fake_workers.cpp
  simulation/hang_test.cpp
  simulation/recovery_test.cpp
  simulation/scenario.cpp
  simulation/simulation_test.cpp
  simulation/wiring.cpp
  simulation/wiring_takeover.cpp)

include(stand_ins/StandIns.cmake)

# Python loads it, so it must not be built with a sanitizer.
add_library(late_threads MODULE workers/late_threads.cpp)
target_compile_features(late_threads PRIVATE cxx_std_20)
target_link_libraries(late_threads PRIVATE ${CMAKE_DL_LIBS})

# These are preloaded into ddprun and its workers.
foreach(shim sick_disk like_gvisor)
  add_library(${shim} MODULE workers/${shim}.cpp)
  target_compile_features(${shim} PRIVATE cxx_std_20)
  target_link_libraries(${shim} PRIVATE ${CMAKE_DL_LIBS})
endforeach()

if(TARGET ddprun_training)
  foreach(worker collectives dump_gradients kernels runtime_faults)
    add_executable(${worker} workers/${worker}.cpp)
    target_link_libraries(${worker} PRIVATE ddprun_training)
  endforeach()
  include(fuzz/Fuzz.cmake)
endif()
