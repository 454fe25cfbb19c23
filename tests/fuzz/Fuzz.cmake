find_package(ZLIB REQUIRED)

add_library(fuzz_targets STATIC
  fuzz/damage.cpp
  fuzz/messages.cpp
  fuzz/servers.cpp
  fuzz/settings.cpp
  fuzz/training_files.cpp
  fuzz/worker_text.cpp)
target_include_directories(fuzz_targets PUBLIC .)
if(NOT DDPRUN_SANITIZE MATCHES fuzzer)
  target_compile_options(fuzz_targets PRIVATE -O0)
endif()
target_link_libraries(fuzz_targets
  PUBLIC ddprun_launcher
  PRIVATE ddprun_training Boost::headers nlohmann_json::nlohmann_json ZLIB::ZLIB)

target_sources(unit_tests PRIVATE fuzz/seeded_test.cpp)
target_link_libraries(unit_tests PRIVATE fuzz_targets)

# Every build knows of it, for the linter's sake, but only the `fuzz` preset can link it.
add_executable(fuzzer EXCLUDE_FROM_ALL fuzz/libfuzzer.cpp)
target_link_libraries(fuzzer PRIVATE fuzz_targets)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
