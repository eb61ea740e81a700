#pragma once

#include <cstdint>

#include "shardmesh/device/tensor.h"

#pragma GCC visibility push(default)
/// DLPack 1.1. The pointers here are its `DLManagedTensor` or `DLManagedTensorVersioned`; the
/// library declares their layout itself, since distributions' headers predate the second.
namespace shardmesh::dlpack {

enum class Abi : std::uint8_t { kLegacy, kVersioned };

/// DLPack's numbers for the device types.
inline constexpr int kCpu = 1;
inline constexpr int kCuda = 2;
inline constexpr int kCudaHost = 3;
inline constexpr int kCudaManaged = 13;

/// Views a managed tensor that is ready in the order of `stream`. It takes ownership even when it
/// throws. `least` restricts a tensor that does not say that it is read-only.
Tensor from_managed(void* managed, Abi abi, Stream stream = {},
                    Mutability least = Mutability::kWritable);

/// A managed tensor that keeps the memory alive. Call `Tensor::lend_to` for the consumer's stream.
void* to_managed(const Tensor& tensor, Abi abi, bool is_copy = false);

/// Calls a managed tensor's deleter.
void release(void* managed, Abi abi);

}  // namespace shardmesh::dlpack
#pragma GCC visibility pop
