#include "shardmesh/kernels/package/nvrtc.h"

#include <filesystem>
#include <memory>
#include <vector>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/kernels/package/embedded.h"
#include "shardmesh/runtime/shared_library.h"

namespace shardmesh::kernels {
namespace {

std::vector<std::string> library_names() {
  if (const auto chosen = environment("SHARDMESH_NVRTC_LIBRARY")) return {*chosen};
  return {"libnvrtc.so.13", "libnvrtc.so.12", "/usr/local/cuda/lib64/libnvrtc.so"};
}

/// NVRTC's C interface, declared here so that a build needs no toolkit. 0 is success.
struct Nvrtc {
  using Program = void*;
  enum Status : std::uint8_t { kOutOfMemory = 1, kInvalidOption = 5, kCompilation = 6 };

  Nvrtc() {
    const SharedLibrary library(library_names());
    if (!library) {
      fail<Unavailable>(
          "NVRTC could not be loaded ({}); install the CUDA toolkit, import a framework that has "
          "it first, or set SHARDMESH_NVRTC_LIBRARY to its file",
          library.error());
    }
    library.load(create, "nvrtcCreateProgram");
    library.load(destroy, "nvrtcDestroyProgram");
    library.load(compile, "nvrtcCompileProgram");
    library.load(describe, "nvrtcGetErrorString");
    library.load(log_size, "nvrtcGetProgramLogSize");
    library.load(log, "nvrtcGetProgramLog");
    library.load(cubin_size, "nvrtcGetCUBINSize");
    library.load(cubin, "nvrtcGetCUBIN");

    // NVRTC loads its built-ins by name, and a copy from pip is on no search path.
    int (*version)(int*, int*) = nullptr;
    library.load(version, "nvrtcVersion");
    int major = 0;
    int minor = 0;
    version(&major, &minor);
    const auto folder = std::filesystem::path(library.path_of("nvrtcVersion")).parent_path();
    const SharedLibrary builtins(
        {folder / fmt::format("libnvrtc-builtins.so.{}.{}", major, minor)});
    include_option = fmt::format("--include-path={}", (folder / "../include").string());
  }

  void check(int status, std::string_view details = "") const {
    if (status == kOutOfMemory) fail<OutOfMemory>("NVRTC ran out of host memory; free some");
    if (status != 0) {
      fail<Unavailable>("NVRTC failed with {}; check its installation\n{}", describe(status),
                        details);
    }
  }

  std::string read(Program program, int (*size_of)(Program, std::size_t*),
                   int (*get)(Program, char*)) const {
    std::size_t size = 0;
    check(size_of(program, &size));
    std::string bytes(size, '\0');
    if (size > 0) check(get(program, bytes.data()));
    return bytes;
  }

  int (*create)(Program*, const char*, const char*, int, const char* const*,
                const char* const*) = nullptr;
  int (*destroy)(Program*) = nullptr;
  int (*compile)(Program, int, const char* const*) = nullptr;
  const char* (*describe)(int) = nullptr;
  int (*log_size)(Program, std::size_t*) = nullptr;
  int (*log)(Program, char*) = nullptr;
  int (*cubin_size)(Program, std::size_t*) = nullptr;
  int (*cubin)(Program, char*) = nullptr;
  std::string include_option;
};

}  // namespace

std::string compile_cuda(const std::string& name, const std::string& source,
                         const std::map<std::string, std::string>& headers,
                         std::uint32_t compute_capability) {
  static const Nvrtc& nvrtc = *new Nvrtc;
  const std::string prelude(embedded_files().at("shardmesh.cuh"));
  std::vector<const char*> names = {"shardmesh.cuh"};
  std::vector<const char*> texts = {prelude.c_str()};
  for (const auto& [header, text] : headers) {
    names.push_back(header.c_str());
    texts.push_back(text.c_str());
  }
  Nvrtc::Program program = nullptr;
  nvrtc.check(nvrtc.create(&program, source.c_str(), name.c_str(), static_cast<int>(names.size()),
                           texts.data(), names.data()));
  const std::unique_ptr<Nvrtc::Program, int (*)(Nvrtc::Program*)> closer(&program, nvrtc.destroy);

  const std::string architecture =
      fmt::format("sm_{}{}", compute_capability, compute_capability >= 90 ? "a" : "");
  const std::string target = "--gpu-architecture=" + architecture;
  const std::vector<const char*> options = {target.c_str(), "--std=c++17", "--no-source-include",
                                            nvrtc.include_option.c_str()};
  const int status = nvrtc.compile(program, static_cast<int>(options.size()), options.data());
  const std::string log = nvrtc.read(program, nvrtc.log_size, nvrtc.log);  // It ends in a zero.
  if (status == Nvrtc::kCompilation || status == Nvrtc::kInvalidOption) {
    fail("{} does not compile for {}:\n{}", name, architecture, log.c_str());
  }
  nvrtc.check(status, log);
  return nvrtc.read(program, nvrtc.cubin_size, nvrtc.cubin);
}

}  // namespace shardmesh::kernels
