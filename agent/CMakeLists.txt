add_library(ddprun_agent STATIC
  accelerators/amd/amd.cpp
  accelerators/amd/device_list.cpp
  accelerators/amd/topology.cpp
  accelerators/cpu_binding.cpp
  accelerators/gpu_health.cpp
  accelerators/gpu_history.cpp
  accelerators/health_check.cpp
  accelerators/health_monitor.cpp
  accelerators/inventory.cpp
  accelerators/nccl_settings.cpp
  accelerators/nvidia/device_list.cpp
  accelerators/nvidia/faults.cpp
  accelerators/nvidia/gpu_reporter.cpp
  accelerators/nvidia/listing.cpp
  accelerators/nvidia/nvidia.cpp
  accelerators/nvidia/nvml.cpp
  accelerators/nvidia/xids.cpp
  accelerators/pinning.cpp
  accelerators/rdma_ports.cpp
  core/agent.cpp
  core/attempt_checks.cpp
  core/job_announcer.cpp
  core/node_setup.cpp
  core/node_workspace.cpp
  core/service_manager.cpp
  core/site_check.cpp
  core/time_limit.cpp
  core/worker_group.cpp
  core/worker_group_ending.cpp
  frameworks/mpi.cpp
  frameworks/mpi/allgather.cpp
  frameworks/mpi/foreign_pmi.cpp
  frameworks/mpi/layout.cpp
  frameworks/mpi/pmi.cpp
  frameworks/mpi/pmix_link.cpp
  frameworks/mpi/pmix_server.cpp
  frameworks/mpi/service.cpp
  frameworks/python_hook.cpp
  frameworks/pytorch.cpp
  gpu_vendors.cpp
  inspect/breakpoints.cpp
  inspect/node_inspector.cpp
  inspect/paused_rank.cpp
  inspect/profiler.cpp
  inspect/samplers.cpp
  inspect/samples.cpp
  inspect/usage_meter.cpp
  launcher_link/control_socket.cpp
  launcher_link/launcher_link.cpp
  lifecycle/attempt_record.cpp
  lifecycle/lifecycle.cpp
  lifecycle/lifecycle_ending.cpp
  lifecycle/lifecycle_link.cpp
  lifecycle/lifecycle_takeover.cpp
  lifecycle/step_text.cpp
  lifecycle/succession.cpp
  network/interface_choice.cpp
  network/network_check.cpp
  network/network_survey.cpp
  network/node_ports.cpp
  network/server_connection.cpp
  observe/activity.cpp
  observe/debuggers.cpp
  observe/diagnosis.cpp
  observe/error_sources.cpp
  observe/failure_inspector.cpp
  observe/gpu_watch.cpp
  observe/memory_watch.cpp
  observe/mpi_failures.cpp
  observe/mpi_watch.cpp
  observe/native_calls.cpp
  observe/native_stacks.cpp
  observe/progress_tracker.cpp
  observe/progress_watcher.cpp
  observe/ras_reply.cpp
  observe/ras_watch.cpp
  observe/snapshot_taker.cpp
  observe/stop_failures.cpp
  observe/work_counters.cpp
  observe/worker_socket.cpp
  output/channel.cpp
  output/console.cpp
  output/final_output.cpp
  output/job_log.cpp
  output/lines.cpp
  output/live_lines.cpp
  output/log_files.cpp
  output/worker_output.cpp
  output/writer.cpp
  process/cgroups.cpp
  process/init.cpp
  process/keeper.cpp
  process/keeper_channel.cpp
  process/keeper_main.cpp
  process/proc_fs.cpp
  process/reaping.cpp
  process/resources.cpp
  process/scratch_directory.cpp
  process/signals.cpp
  process/spawn.cpp
  process/standbys.cpp
  process/sweep.cpp
  process/tool.cpp
  process/training_process.cpp
  snapshots/buffer_pool.cpp
  snapshots/catalogue.cpp
  snapshots/checkpoint_folder.cpp
  snapshots/codec.cpp
  snapshots/dcp_metadata.cpp
  snapshots/disk_worker.cpp
  snapshots/leader.cpp
  snapshots/leader_host.cpp
  snapshots/peer_link.cpp
  snapshots/piece_store.cpp
  snapshots/rank_link.cpp
  snapshots/retention.cpp
  snapshots/service.cpp
  snapshots/session.cpp
  snapshots/session_taking.cpp
  snapshots/transfers.cpp
  viewer/debug_terminal.cpp
  viewer/job_channel.cpp
  viewer/keyboard.cpp
  workers/broadcast_watch.cpp
  workers/graceful_stop.cpp
  workers/preloader.cpp
  workers/worker.cpp
  workers/worker_command.cpp)
ddprun_expose_headers(ddprun_agent agent)
target_link_libraries(ddprun_agent
  PUBLIC ddprun_rendezvous
  PRIVATE Boost::headers nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

target_include_directories(ddprun_agent SYSTEM PRIVATE "${xxHash_HEADERS}")

file(GLOB_RECURSE hook_files CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/frameworks/python" frameworks/python/*.py)
foreach(file ${hook_files})
  configure_file(frameworks/python/${file} "${PROJECT_BINARY_DIR}/${DDPRUN_LIBEXEC}/python/${file}" COPYONLY)
  cmake_path(GET file PARENT_PATH folder)
  install(FILES frameworks/python/${file} DESTINATION "${DDPRUN_ROOT}${DDPRUN_LIBEXEC}/python/${folder}")
endforeach()

if(DDPRUN_SANITIZE STREQUAL thread)
  # TSan takes every clone() for a fork, and then stops seeing the parent's locks.
  target_compile_definitions(ddprun_agent PRIVATE clone=__clone)
endif()
