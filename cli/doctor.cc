#include <algorithm>
#include <bit>
#include <ranges>

#include "shardmesh/cli/command.h"
#include "shardmesh/collectives/library_info.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/core/version.h"
#include "shardmesh/runtime/gpu.h"

namespace shardmesh::cli {
namespace {

std::optional<std::string> unless_empty(const std::string& text) {
  return text.empty() ? std::nullopt : std::optional(text);
}

std::optional<std::string> cuda_version(int code) {
  if (code == 0) return std::nullopt;
  return fmt::format("{}.{}", code / 1000, code % 1000 / 10);
}

std::string capability(const GpuInfo& gpu) {
  return fmt::format("{}.{}", gpu.compute_capability / 10, gpu.compute_capability % 10);
}

JsonText library_json(const LibraryInfo& library) {
  return JsonText::object({{"usable", library.usable()},
                           {"version", unless_empty(library.version)},
                           {"path", unless_empty(library.path)},
                           {"problem", unless_empty(library.problem)}});
}

std::string describe(const LibraryInfo& library) {
  return library.usable() ? fmt::format("{} at {}", library.version, library.path)
                          : "not usable: " + library.problem;
}

struct LinkFinding {
  std::string between;
  std::string link;
  std::string reason;
};

/// The link that a job started here would use for each kind of peer.
std::vector<LinkFinding> find_links(const GpuSupport& cuda) {
  const std::string unshared = shared_memory_problem();
  const std::string unreadable = in_place_problem();
  const std::string far = mpi_info().usable() ? "mpi, gloo or store" : "gloo or store";
  std::vector<LinkFinding> links;
  if (!unshared.empty()) {
    links.push_back({"CPUs of one host", far, unshared});
  } else if (!unreadable.empty()) {
    links.push_back({"CPUs of one host", "shared_memory", unreadable});
  } else {
    links.push_back({"CPUs of one host", "in_place", "processes can read each other's memory"});
  }
  links.push_back(
      {"CPUs of two hosts", far, "the launcher decides: mpirun, torchrun or any other"});
  if (cuda.num_gpus == 0) return links;
  links.push_back({"ranks on one GPU", unshared.empty() ? "cuda_ipc" : far,
                   unshared.empty() ? "processes can pass each other handles" : unshared});
  const bool all_reach = std::ranges::all_of(std::views::iota(0, cuda.num_gpus), [&](int gpu) {
    return std::popcount(gpus_in_reach(gpu)) == cuda.num_gpus;
  });
  links.push_back({"two GPUs", "nccl",
                   cuda.num_gpus == 1 ? "this machine shows only one"
                   : all_reach ? "it is the default; SHARDMESH_PEER_ACCESS=1 selects cuda_ipc"
                               : "not all of these GPUs have peer access"});
  return links;
}

void print_json(const GpuSupport& cuda) {
  std::vector<JsonText> gpus;
  for (const GpuInfo& gpu : list_gpus()) {
    gpus.push_back(JsonText::object({{"name", gpu.name},
                                     {"memory_bytes", gpu.memory_bytes},
                                     {"compute_capability", capability(gpu)}}));
  }
  std::vector<JsonText> links;
  for (const LinkFinding& link : find_links(cuda)) {
    links.push_back(JsonText::object(
        {{"between", link.between}, {"link", link.link}, {"reason", link.reason}}));
  }
  Console::print_json({{"version", version()},
                       {"cuda", JsonText::object({{"usable", cuda.num_gpus > 0},
                                                  {"toolkit", cuda_version(cuda.toolkit_version)},
                                                  {"driver", cuda_version(cuda.driver_version)},
                                                  {"problem", unless_empty(cuda.problem)}})},
                       {"gpus", gpus},
                       {"nccl", library_json(nccl_info())},
                       {"mpi", library_json(mpi_info())},
                       {"links", links}});
}

void print(const GpuSupport& cuda, const Console& console) {
  const std::optional<std::string> toolkit = cuda_version(cuda.toolkit_version);
  const std::optional<std::string> driver = cuda_version(cuda.driver_version);
  std::vector<Row> rows = {
      {"shardmesh", std::string(version()) +
                        (toolkit ? ", built with CUDA " + *toolkit : ", built without CUDA")}};
  if (toolkit) rows.push_back({"driver", driver ? "for CUDA " + *driver : "not found"});
  const std::vector<GpuInfo> gpus = list_gpus();
  if (gpus.empty()) rows.push_back({"GPUs", "none usable: " + cuda.problem});
  for (std::size_t i = 0; i < gpus.size(); ++i) {
    rows.push_back({fmt::format("GPU {}", i),
                    fmt::format("{}, {}, compute capability {}", gpus[i].name,
                                format_bytes(gpus[i].memory_bytes), capability(gpus[i]))});
  }
  rows.push_back({"NCCL", describe(nccl_info())});
  rows.push_back({"MPI", describe(mpi_info())});
  for (const LinkFinding& link : find_links(cuda)) {
    rows.push_back({link.between, fmt::format("{}, because {}", link.link, link.reason)});
  }
  console.print_facts(rows);
}

ExitCode run_doctor(const Arguments& arguments, const Console& console) {
  if (arguments.has("--json")) {
    print_json(gpu_support());
  } else {
    print(gpu_support(), console);
  }
  return kSuccess;
}

}  // namespace

Command doctor_command() {
  return {
      .name = "doctor",
      .summary = "Report on the CUDA driver, GPUs, NCCL, MPI and links, and what to do about gaps",
      .examples = {"--json"},
      .run = run_doctor};
}

}  // namespace shardmesh::cli
