#pragma once

#include <sys/types.h>

#include <cstdint>

#include "shardmesh/plan/box_op.h"

/// Reading another process's memory where it lies, with the kernel's help.
namespace shardmesh::direct {

inline constexpr const char* kReadsRefused =
    "the kernel refuses reads between processes (kernel.yama.ptrace_scope, or a seccomp profile)";

/// Some mappings, such as a driver's, cannot be read even where others can.
bool can_read(pid_t pid, std::uintptr_t address);

/// The bytes in each contiguous run of a box that is read in row-major order.
std::int64_t run_bytes(const Dims& extent, const Dims& strides, DType dtype);

/// Runs `part` of a plain copy from the memory of `pid` to one destination here. Both operands'
/// offsets are whole addresses. Returns false if some of it could not be read.
bool read_in_place(pid_t pid, const BoxOp& copy, Range part);

}  // namespace shardmesh::direct
