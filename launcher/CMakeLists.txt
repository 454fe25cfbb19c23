add_library(ddprun_launcher STATIC
  backends/allocation_plan.cpp
  backends/call_back.cpp
  backends/daemon_plan.cpp
  backends/daemon_transport.cpp
  backends/fan_out.cpp
  backends/fan_out_plan.cpp
  backends/forwarded_variables.cpp
  backends/launch_controller.cpp
  backends/login_transport.cpp
  backends/node_main.cpp
  backends/run_node.cpp
  backends/srun_link.cpp
  backends/srun_output.cpp
  backends/srun_transport.cpp
  check/check_runner.cpp
  check/findings.cpp
  check/key_value_client.cpp
  check/links.cpp
  check/messages.cpp
  check/nccl_findings.cpp
  check/network_findings.cpp
  check/participant.cpp
  check/probe_child.cpp
  check/profile.cpp
  check/report.cpp
  commands/inquiry.cpp
  commands/inspect.cpp
  commands/job_finder.cpp
  commands/jobs.cpp
  commands/log_reader.cpp
  commands/run.cpp
  commands/run_here.cpp
  commands/top.cpp
  daemon/daemon_channel.cpp
  daemon/daemon_link.cpp
  daemon/gpu_grant.cpp
  daemon/gpu_lister.cpp
  daemon/isolation.cpp
  daemon/job_follower.cpp
  daemon/job_listing.cpp
  daemon/job_service.cpp
  daemon/job_starter.cpp
  daemon/job_store.cpp
  daemon/messages.cpp
  daemon/stdio_service.cpp
  history/history_builder.cpp
  history/history_recorder.cpp
  history/history_store.cpp
  history/job_history.cpp
  options/config_file.cpp
  options/flags.cpp
  options/host_file.cpp
  options/host_list.cpp
  options/job_spec.cpp
  options/key_file.cpp
  options/parser.cpp
  options/subcommands.cpp
  options/user_file.cpp
  options/values.cpp
  plan/check_options.cpp
  plan/installation.cpp
  plan/program.cpp
  plan/rendezvous_plan.cpp
  plan/run_plan.cpp
  plan/site_plan.cpp
  plan/slurm_plan.cpp
  remote/build_id.cpp
  remote/child.cpp
  remote/filter.cpp
  remote/login.cpp
  remote/login_command.cpp
  remote/shipments.cpp
  remote/sync_source.cpp
  remote/synced_folder.cpp
  render/clock_text.cpp
  render/completion.cpp
  render/dry_run.cpp
  render/event_text.cpp
  render/figures_view.cpp
  render/help.cpp
  render/history_summary.cpp
  render/job_view.cpp
  render/node_event_text.cpp
  render/profile_view.cpp
  render/report_file.cpp
  render/status_file.cpp
  render/table.cpp
  render/timeline_page.cpp
  render/verdict_text.cpp
  servers/daemon.cpp
  servers/metrics_server.cpp
  servers/rendezvous.cpp
  servers/server_host.cpp
  sites/flux.cpp
  sites/grid_engine.cpp
  sites/kubernetes.cpp
  sites/pbs.cpp
  sites/sagemaker.cpp
  sites/site.cpp
  sites/sites.cpp
  sites/skypilot.cpp
  sites/slurm/slurm.cpp
  sites/slurm/slurm_processes.cpp
  sites/slurm/slurm_queries.cpp
  sites/slurm/slurm_tasks.cpp
  sites/slurm/srun_call.cpp
  system/account.cpp
  system/atomic_file.cpp
  system/file_times.cpp
  system/full_screen.cpp
  system/working_directory.cpp)
ddprun_expose_headers(ddprun_launcher launcher)
target_compile_definitions(ddprun_launcher PUBLIC DDPRUN_VERSION="${PROJECT_VERSION}")
target_link_libraries(ddprun_launcher
  PUBLIC ddprun_agent
  PRIVATE Boost::headers nlohmann_json::nlohmann_json)

add_executable(ddprun main.cpp)
# The linker keeps the first copy of a template, and the JSON parser should be the fast one.
target_link_libraries(ddprun PRIVATE ddprun_protocol ddprun_launcher)
set_target_properties(ddprun PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
# A host is sent ddprun unless it has a program with this id, which must therefore change with the hook.
file(GLOB_RECURSE hook_files CONFIGURE_DEPENDS ../agent/frameworks/python/*.py)
foreach(file ${hook_files})
  file(SHA1 "${file}" hash)
  string(SHA1 hook_hash "${hook_hash}${hash}")
endforeach()
string(SUBSTRING "${hook_hash}" 0 12 hook_hash)
target_link_options(ddprun PRIVATE LINKER:--build-id=sha1 LINKER:--defsym=ddprun_hook_hash=0x${hook_hash} LINKER:--export-dynamic-symbol=ddprun_hook_hash)
if(DDPRUN_SELF_CONTAINED)
  target_link_options(ddprun PRIVATE -static-libstdc++ -static-libgcc LINKER:--gc-sections,--as-needed,-z,now)
endif()
install(TARGETS ddprun DESTINATION "${DDPRUN_ROOT}bin")
if(DDPRUN_BUNDLED_OPENSSL)
  install(FILES "${DDPRUN_BUNDLED_OPENSSL}/lib/libssl.so.3" "${DDPRUN_BUNDLED_OPENSSL}/lib/libcrypto.so.3"
          DESTINATION "${DDPRUN_ROOT}${DDPRUN_LIB}")
  install(FILES "${DDPRUN_BUNDLED_OPENSSL}/LICENSE.txt" DESTINATION "${DDPRUN_ROOT}share/doc/ddprun" RENAME OpenSSL-LICENSE.txt)
endif()
configure_file(../scripts/ddprun-srun "${PROJECT_BINARY_DIR}/bin/ddprun-srun" COPYONLY)
install(PROGRAMS ../scripts/ddprun-srun DESTINATION "${DDPRUN_ROOT}bin")
install(DIRECTORY ../scripts/systemd/system ../scripts/systemd/user DESTINATION "${DDPRUN_ROOT}lib/systemd")
install(FILES ../scripts/systemd/sysusers.conf DESTINATION "${DDPRUN_ROOT}lib/sysusers.d" RENAME ddprun.conf)
install(FILES ../scripts/example.sbatch DESTINATION "${DDPRUN_ROOT}share/doc/ddprun")

add_executable(write_manual render/man_page.cpp render/write_manual.cpp)
target_link_libraries(write_manual PRIVATE ddprun_launcher)
set(manual share/man/man1/ddprun.1 share/bash-completion/completions/ddprun share/zsh/site-functions/_ddprun)
foreach(file ${manual})
  cmake_path(GET file PARENT_PATH folder)
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/${folder}")
  install(FILES "${PROJECT_BINARY_DIR}/${file}" DESTINATION "${DDPRUN_ROOT}${folder}")
endforeach()
list(TRANSFORM manual PREPEND "${PROJECT_BINARY_DIR}/")
add_custom_command(OUTPUT ${manual} COMMAND ${DDPRUN_MANUAL_WRITER} ${manual} DEPENDS ${DDPRUN_MANUAL_WRITER} VERBATIM)
add_custom_target(ddprun_manual ALL DEPENDS ${manual})

# A small program starts sooner, and these spend their time in the kernel.
if(CMAKE_CXX_FLAGS_RELEASE MATCHES -O2)
  foreach(target ddprun_launcher ddprun_agent)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-Os>)
  endforeach()
endif()
