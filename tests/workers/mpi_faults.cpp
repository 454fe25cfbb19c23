// An MPI program in which one rank goes wrong. The tests compile it for each MPI.
// usage: mpi_faults [FAULT RANK | paced | paired]

#include <mpi.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

[[gnu::noinline]] void load_batch() {
  for (;;) pause();
}

bool is_told_to_go() { return access("go", F_OK) == 0; }

// These look stuck at every glance, but make progress.
void work_quietly(const std::string& how, int rank) {
  MPI_Comm pair{};
  MPI_Comm_split(MPI_COMM_WORLD, how == "paced" || rank > 0 ? 1 : 0, rank, &pair);
  int is_done = how != "paced" && rank == 0 ? 1 : 0;
  const double end = MPI_Wtime() + 5;
  std::vector<double> numbers(how == "paced" ? 1 : 1 << 20);
  for (volatile long step = 0; is_done == 0; step = step + 1) {
    if (how == "paced" && rank == 0) usleep(50'000);
    numbers[0] = MPI_Wtime() > end ? 1 : 0;
    MPI_Allreduce(MPI_IN_PLACE, numbers.data(), numbers.size(), MPI_DOUBLE, MPI_MAX, pair);
    is_done = numbers[0] > 0 ? 1 : 0;
  }
  MPI_Comm_free(&pair);
}

int main(int argc, char** argv) {
  const bool is_culprit = argc > 2 && std::string(argv[2]) == std::getenv("RANK");
  const std::string fault = is_culprit ? argv[1] : "";
  if (fault == "skips_init") return 0;
  if (fault == "hangs_before_init") load_batch();

  MPI_Init(&argc, &argv);
  int rank = 0;
  int size = 0;
  int neighbours = 0;
  int sum = 0;
  MPI_Comm node{};
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
  MPI_Comm_size(node, &neighbours);
  MPI_Comm_free(&node);
  MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  std::printf("{\"rank\": %d, \"RANK\": %s, \"size\": %d, \"neighbours\": %d, \"sum\": %d}\n", rank,
              std::getenv("RANK"), size, neighbours, sum);
  std::fflush(stdout);
  MPI_Comm copy{};
  MPI_Comm_dup(MPI_COMM_WORLD, &copy);
  MPI_Barrier(MPI_COMM_WORLD);

  if (fault == "crashes") std::raise(SIGKILL);
  if (fault == "crashes_once" && std::string(std::getenv("DDPRUN_ATTEMPT")) == "0")
    std::raise(SIGKILL);
  if (fault == "aborts") MPI_Abort(MPI_COMM_WORLD, 7);
  if (fault == "aborts_copy") MPI_Abort(copy, 7);
  if (fault == "aborts_copy_with_0") MPI_Abort(copy, 0);
  if (fault == "aborts_self") MPI_Abort(MPI_COMM_SELF, 7);
  if (fault == "misuses_copy") MPI_Send(&rank, 1, MPI_INT, size, 0, copy);
  if (fault == "returns") return 0;
  if (fault == "hangs") load_batch();
  if (fault == "misuses") MPI_Send(&rank, 1, MPI_INT, size, 0, MPI_COMM_WORLD);
  if (fault == "receives") MPI_Recv(&sum, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (fault == "spawns") {
    MPI_Comm_spawn("true", MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &node,
                   MPI_ERRCODES_IGNORE);
  }
  if (fault == "computes") {
    std::thread([] {
      while (!is_told_to_go()) continue;
    }).join();
  }
  if (argc == 2) work_quietly(argv[1], rank);
  MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  MPI_Comm_free(&copy);
  MPI_Finalize();
  if (fault == "skips_exit_handlers") _exit(0);
}
