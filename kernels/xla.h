#pragma once

#include <cstddef>

#pragma GCC visibility push(default)
/// The entry points through which XLA runs a kernel call. Both take the compressed form of the
/// call, and buffers in the order operands, then results.
namespace shardmesh::kernels {

/// The legacy custom call. `status` is an XlaCustomCallStatus.
void xla_custom_call(void* stream, void** buffers, const char* opaque, std::size_t opaque_bytes,
                     void* status) noexcept;

/// Pointers to XLA_FFI_Handler functions, which read the string attribute "opaque".
struct XlaHandlers {
  void* initialize;  ///< Loads and tunes, so that `execute` can be captured in a CUDA graph.
  void* execute;
};

/// Throws Unavailable if the library was built without jaxlib's headers.
XlaHandlers xla_handlers();

}  // namespace shardmesh::kernels
#pragma GCC visibility pop
