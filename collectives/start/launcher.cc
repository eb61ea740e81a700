#include "shardmesh/collectives/start/launcher.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"

namespace shardmesh {
namespace {

struct Variables {
  const char* rank;
  const char* size;
  const char* local_rank;
};

constexpr Variables kOwn = {"SHARDMESH_RANK", "SHARDMESH_SIZE", "LOCAL_RANK"};
constexpr Variables kTorch = {"RANK", "WORLD_SIZE", "LOCAL_RANK"};
constexpr Variables kOpenMpi = {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                "OMPI_COMM_WORLD_LOCAL_RANK"};
constexpr Variables kOtherMpi = {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"};

std::optional<LaunchFacts> read(const Variables& names) {
  const std::optional<int> rank = environment_count(names.rank);
  const std::optional<int> size = environment_count(names.size);
  if (rank.has_value() != size.has_value()) {
    fail(
        "initialize: {} is set but {} is not, so the job was not launched whole; set both, or "
        "pass rank and size",
        rank ? names.rank : names.size, rank ? names.size : names.rank);
  }
  if (!rank) return std::nullopt;
  return LaunchFacts{*rank, *size, environment_count(names.local_rank)};
}

std::optional<LaunchFacts> read_slurm() {
  if (environment("SLURM_STEP_NUM_TASKS")) {
    return read({"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"});
  }
  // A job that asked for no number of tasks has one, and only its rank is set.
  if (!environment("SLURM_NTASKS")) return std::nullopt;
  std::optional<LaunchFacts> launch = read({"SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"});
  if (launch && launch->size > 1 && environment("SLURM_JOB_ID") && !environment("SLURM_STEP_ID")) {
    fail(
        "initialize: the Slurm job has {} tasks, but sbatch runs its script only once, so the "
        "others will never start; put srun before the command, or pass rank=0 and size=1 to run "
        "alone",
        launch->size);
  }
  return launch;
}

/// The innermost launcher wins: torchrun may run under mpirun or srun, and mpirun under Slurm.
LaunchFacts from_environment() {
  if (const auto own = read(kOwn)) return *own;
  const std::optional<LaunchFacts> mpi = read(kOpenMpi);
  if (const auto torch = read(kTorch)) {
    if (mpi && mpi->size > 1 && !environment("TORCHELASTIC_RUN_ID") &&
        (mpi->rank != torch->rank || mpi->size != torch->size)) {
      fail(
          "initialize: mpirun started rank {} of {}, but RANK and WORLD_SIZE say {} of {}; unset "
          "them, or pass rank and size",
          mpi->rank, mpi->size, torch->rank, torch->size);
    }
    return *torch;
  }
  if (mpi) return *mpi;
  if (const auto other = read(kOtherMpi)) return *other;
  return read_slurm().value_or(LaunchFacts{});
}

/// A program that numbers its ranks itself still sits where its launcher put it.
std::optional<int> local_rank_of_any_launcher() {
  for (const char* name : {kTorch.local_rank, kOpenMpi.local_rank, kOtherMpi.local_rank}) {
    if (const std::optional<int> rank = environment_count(name)) return rank;
  }
  // Outside a step, every process of a Slurm job inherits the batch script's.
  return environment("SLURM_STEP_NUM_TASKS") ? environment_count("SLURM_LOCALID") : std::nullopt;
}

}  // namespace

LaunchFacts detect_launch(const JobOptions& options) {
  if (options.rank.has_value() != options.size.has_value()) {
    fail("initialize: only one of rank and size is given; give both, or neither");
  }
  LaunchFacts launch =
      options.rank ? LaunchFacts{*options.rank, *options.size} : from_environment();
  if (options.rank) launch.local_rank = local_rank_of_any_launcher();
  if (launch.size < 1 || launch.size > limits::kDevices || launch.rank < 0 ||
      launch.rank >= launch.size) {
    fail("initialize: there is no rank {} in a job of size {}; ranks are from 0 to size - 1",
         launch.rank, launch.size);
  }
  const auto describes_job = [&](const Variables& names) {
    return environment_count(names.rank) == launch.rank &&
           environment_count(names.size) == launch.size;
  };
  launch.under_mpi = launch.size > 1 && (options.mpi_communicator || describes_job(kOpenMpi));
  launch.under_torch = describes_job(kTorch);
  launch.directory = options.directory;
  // The jobs of two communicators would both meet in the environment's.
  if (launch.directory.empty() && !options.mpi_communicator)
    launch.directory = environment("SHARDMESH_DIRECTORY").value_or("");
  if (const auto id = environment("SLURM_JOB_ID")) {
    launch.slurm_directory =
        fmt::format("{}/.shardmesh/{}.{}", environment("SLURM_SUBMIT_DIR").value_or("."), *id,
                    environment("SLURM_STEP_ID").value_or("0"));
  }
  return launch;
}

}  // namespace shardmesh
