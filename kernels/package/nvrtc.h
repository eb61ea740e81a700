#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace shardmesh::kernels {

/// Compiles CUDA source to a cubin with NVRTC, which is loaded on first use and needs no GPU.
/// `headers` are by the name that includes them; <shardmesh.cuh> and the toolkit's are there too.
/// Throws Unavailable, OutOfMemory, or InvalidArgument with the compiler's log.
std::string compile_cuda(const std::string& name, const std::string& source,
                         const std::map<std::string, std::string>& headers,
                         std::uint32_t compute_capability);

}  // namespace shardmesh::kernels
