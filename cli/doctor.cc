#include "shardmesh/cli/command.h"
#include "shardmesh/collectives/library_info.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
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

void print_json(const GpuSupport& cuda) {
  std::vector<JsonText> gpus;
  for (const GpuInfo& gpu : list_gpus()) {
    gpus.push_back(JsonText::object({{"name", gpu.name},
                                     {"memory_bytes", gpu.memory_bytes},
                                     {"compute_capability", capability(gpu)}}));
  }
  Console::print_json({{"version", SHARDMESH_VERSION},
                       {"cuda", JsonText::object({{"usable", cuda.num_gpus > 0},
                                                  {"toolkit", cuda_version(cuda.toolkit_version)},
                                                  {"driver", cuda_version(cuda.driver_version)},
                                                  {"problem", unless_empty(cuda.problem)}})},
                       {"gpus", gpus},
                       {"nccl", library_json(nccl_info())},
                       {"mpi", library_json(mpi_info())}});
}

void print(const GpuSupport& cuda, const Console& console) {
  const std::optional<std::string> toolkit = cuda_version(cuda.toolkit_version);
  const std::optional<std::string> driver = cuda_version(cuda.driver_version);
  std::vector<Row> rows = {
      {"shardmesh",
       SHARDMESH_VERSION + (toolkit ? ", built with CUDA " + *toolkit : ", built without CUDA")}};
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
  console.print_facts(rows);
}

ExitCode run(const Arguments& arguments, const Console& console) {
  if (arguments.has("--json")) {
    print_json(gpu_support());
  } else {
    print(gpu_support(), console);
  }
  return kSuccess;
}

}  // namespace

Command doctor_command() {
  return {.name = "doctor",
          .summary = "Report on the CUDA driver, GPUs, NCCL and MPI, and what to do about gaps",
          .examples = {"--json"},
          .run = run};
}

}  // namespace shardmesh::cli
