# The protocol stands alone and has no Asio, because workers link it.
add_library(ddprun_protocol STATIC
  base/formatting.cpp
  base/placeholders.cpp
  base/text.cpp
  base/trace.cpp
  protocol/agent_connection.cpp
  protocol/codec.cpp
  protocol/framing.cpp)
ddprun_expose_headers(ddprun_protocol rendezvous/base)
ddprun_expose_headers(ddprun_protocol rendezvous/protocol)
target_link_libraries(ddprun_protocol
  PUBLIC ${DDPRUN_FMT}
  PRIVATE Boost::headers nlohmann_json::nlohmann_json)
# That code is never used, but would have every launch load libm.
target_compile_definitions(ddprun_protocol PUBLIC FMT_USE_LONG_DOUBLE=0)

add_library(ddprun_rendezvous STATIC
  analysis/attempt_history.cpp
  analysis/causes.cpp
  analysis/failures/judge.cpp
  analysis/failures/suspects.cpp
  analysis/hangs/absent_ranks.cpp
  analysis/hangs/init_mistakes.cpp
  analysis/hangs/job_snapshot.cpp
  analysis/hangs/mismatch.cpp
  analysis/hangs/native_waits.cpp
  analysis/hangs/stacks.cpp
  analysis/hangs/stall.cpp
  analysis/hangs/stall_text.cpp
  analysis/hangs/stragglers.cpp
  analysis/hangs/wait_graph.cpp
  analysis/known_errors.cpp
  analysis/time_account.cpp
  client/herald.cpp
  client/node_check.cpp
  client/peer_call.cpp
  client/rendezvous_client.cpp
  client/rendezvous_takeover.cpp
  client/server_link.cpp
  client/store_voucher.cpp
  coordinator/access_control.cpp
  coordinator/admission.cpp
  coordinator/assembling.cpp
  coordinator/assignments.cpp
  coordinator/attempt.cpp
  coordinator/coordinator.cpp
  coordinator/electorate.cpp
  coordinator/ended.cpp
  coordinator/failure_collector.cpp
  coordinator/gpu_shares.cpp
  coordinator/hang_detector.cpp
  coordinator/history_feed.cpp
  coordinator/job_registry.cpp
  coordinator/job_state.cpp
  coordinator/join_handler.cpp
  coordinator/join_log.cpp
  coordinator/key_value_store.cpp
  coordinator/membership.cpp
  coordinator/node_pool.cpp
  coordinator/phases.cpp
  coordinator/progress_monitor.cpp
  coordinator/quorum.cpp
  coordinator/recovering.cpp
  coordinator/recovery.cpp
  coordinator/software.cpp
  coordinator/suspect_nodes.cpp
  coordinator/taking_over.cpp
  net/address.cpp
  net/background.cpp
  net/event_loop.cpp
  net/interfaces.cpp
  net/local_socket.cpp
  net/munge.cpp
  net/port_holder.cpp
  net/socket_table.cpp
  net/sockets.cpp
  net/tls.cpp
  protocol/launcher_messages.cpp
  server/port_multiplexer.cpp
  server/rendezvous_server.cpp
  server/store_guard.cpp
  server/store_server.cpp
  torch_store/request.cpp
  torch_store/store.cpp)
ddprun_expose_headers(ddprun_rendezvous rendezvous)
target_compile_definitions(ddprun_rendezvous PRIVATE BOOST_ASIO_NO_DEPRECATED)
target_link_libraries(ddprun_rendezvous
  PUBLIC ddprun_protocol Threads::Threads
  PRIVATE Boost::headers nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_include_directories(ddprun_rendezvous SYSTEM PRIVATE "${OpenSSL_HEADERS}")
