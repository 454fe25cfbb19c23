#pragma once

// For the codecs that put these on a wire or in a file.

#include "rendezvous/protocol/launcher_messages.hpp"
#include "rendezvous/protocol/wire.hpp"

namespace ddprun {

BOOST_DESCRIBE_ENUM(StandardStream, out, err)
BOOST_DESCRIBE_STRUCT(Display, (),
                      (out_is_terminal, err_is_terminal, is_one_destination, rows, columns))

namespace launcher_link {

BOOST_DESCRIBE_ENUM(NodeState, starting, running, ending, restarting, spare, not_answering,
                    other_release)
BOOST_DESCRIBE_STRUCT(GivenSetting, (), (flag, value, source))
BOOST_DESCRIBE_STRUCT(Server, (), (port, addresses))
BOOST_DESCRIBE_STRUCT(Order, (),
                      (directory, called_from, settings, program, environment, secret,
                       on_one_machine, server, reached_at, display, predecessor))
BOOST_DESCRIBE_STRUCT(Started, (), (world_size))
BOOST_DESCRIBE_STRUCT(Signal, (), (signal))
BOOST_DESCRIBE_STRUCT(Input, (), (bytes))
BOOST_DESCRIBE_STRUCT(Hold, (), (is_held))
BOOST_DESCRIBE_STRUCT(Abort, (), (cause, unless_started, spares_stay))
BOOST_DESCRIBE_STRUCT(Ended, (), (verdict, is_shared, is_drained))
BOOST_DESCRIBE_STRUCT(Output, (), (stream, source, label, text))
BOOST_DESCRIBE_STRUCT(RankStatus, (), (rank, gpu, pid, state, last_output))
BOOST_DESCRIBE_STRUCT(NodeStatus, (),
                      (job_id, run, host, node_rank, nodes, world_size, state, command, began,
                       ranks, picture))
BOOST_DESCRIBE_STRUCT(SyncedFile, (), (path, stamp))
BOOST_DESCRIBE_STRUCT(Sync, (), (project, job, files))
BOOST_DESCRIBE_STRUCT(Archive, (), (bytes))
BOOST_DESCRIBE_STRUCT(Serve, (), (slot))
BOOST_DESCRIBE_STRUCT(WantsFiles, (), (indices))
BOOST_DESCRIBE_STRUCT(Synced, (), (folder, inherited, linked, rewritten, problem))
BOOST_DESCRIBE_STRUCT(Paused, (), (rank, run))
BOOST_DESCRIBE_STRUCT(Relayed, (), (payload))
BOOST_DESCRIBE_STRUCT(Voting, (), (id, electorate))
BOOST_DESCRIBE_STRUCT(Gone, (), (id, electorate))
BOOST_DESCRIBE_STRUCT(Query, (), (wants_picture))

}  // namespace launcher_link
}  // namespace ddprun
