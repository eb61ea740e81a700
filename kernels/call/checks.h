#pragma once

#include <cstdint>
#include <span>

#include "shardmesh/kernels/call.h"
#include "shardmesh/kernels/call/driver.h"
#include "shardmesh/kernels/launch.h"

/// What is refused before a launch. All of these throw InvalidArgument.
namespace shardmesh::kernels {

/// The limits of any GPU, and the buffers' number, sizes and alignment. Surplus buffers pass.
void check_call(const KernelCall& call, std::span<const BufferRef> buffers);
void check_call(const AutotunedCall& call, std::span<const BufferRef> buffers);

/// That a GPU has the features which a call uses.
void check_gpu(const KernelCall& call, const GpuFacts& gpu);
/// Whether a block of the call fits on one of the GPU's multiprocessors.
bool fits(const KernelCall& call, const Function& function, const GpuFacts& gpu);
/// That, and that the call's parameters are the entry's.
void check_function(const KernelCall& call, const Function& function, const GpuFacts& gpu);

/// That nothing in a cubin's tables lies past its end, which the driver is not told.
void check_cubin(const Code& code);

/// The global scratch of a whole launch.
std::uint64_t scratch_bytes(const KernelCall& call);

/// For a parameter that `check_call` has passed.
TiledView tiled_view(const TmaParameter& tma, void* base);

}  // namespace shardmesh::kernels
