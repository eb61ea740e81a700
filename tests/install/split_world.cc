// Four MPI ranks make two jobs of two, twice over, and then one job of four.

#define OMPI_SKIP_MPICXX
#include <mpi.h>

#include <cstdio>
#include <numeric>
#include <vector>

#include "shardmesh/device/shardmesh.h"

namespace sm = shardmesh;

namespace {

void print_refusal(const sm::JobOptions& options) {
  try {
    sm::initialize(options);
  } catch (const sm::InvalidArgument& error) {
    std::printf("%s\n", error.what());
  }
}

/// The job's values start at its colour's hundred, so data from the other job would show.
void run_job(int world_rank, int colour) {
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, colour, -world_rank, &comm);  // The order is reversed.
  if (world_rank == 0) print_refusal({.rank = 0, .size = 4, .mpi_communicator = comm});
  sm::initialize({.timeout = 60, .direct = false, .mpi_communicator = comm});
  int sum = 0;
  MPI_Allreduce(&world_rank, &sum, 1, MPI_INT, MPI_SUM, comm);
  MPI_Comm_free(&comm);

  std::vector<int> values(16);
  std::iota(values.begin(), values.end(), 100 * colour);
  const sm::Mesh mesh = sm::create_mesh({{"x", 2}});
  const sm::DTensor rows = sm::distribute({values.data(), sm::DType::kInt32, {.shape = {4, 4}}},
                                          sm::Layout::from_specs({"x", "unsharded"}, mesh));
  const sm::DTensor columns = sm::relayout(rows, sm::Layout::from_specs({"unsharded", "x"}, mesh));
  const sm::Tensor whole = sm::gather(columns);
  std::printf("world %d is %d of %d over %s: sum %d, last %d\n", world_rank, sm::client_id(),
              sm::num_clients(), sm::links()[0].cpu.c_str(), sum,
              static_cast<const int*>(whole.data())[15]);
  sm::shutdown();
}

}  // namespace

int main(int argc, char** argv) {
  print_refusal({.mpi_communicator = MPI_COMM_WORLD});
  int provided = 0;
  int rank = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  print_refusal({.mpi_communicator = MPI_COMM_NULL});
  run_job(rank, 1 + rank / 2);
  run_job(rank, 3 + rank % 2);
  sm::initialize({.timeout = 60});
  std::printf("then %d ranks\n", sm::num_clients());
  sm::shutdown();
  return MPI_Finalize();
}
