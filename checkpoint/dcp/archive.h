#pragma once

#include <functional>
#include <string>

#include "shardmesh/checkpoint/state.h"
#include "shardmesh/core/shape.h"

/// What `torch.save` writes: a ZIP archive, not compressed, with a pickle and the tensors' storage.
/// Errors are InvalidArgument.
namespace shardmesh::checkpoint::dcp {

/// Reads from the file that has the archive.
using ReadBytes = std::function<std::string(Range)>;

/// Where the elements of an archive's one tensor are.
struct Elements {
  Range bytes;   ///< In the file, from the first element to past the last.
  Dims strides;  ///< In elements; empty if it is dense and row-major.
};

/// `archive` is its place in the file. The tensor must have this dtype and this shape, which is not
/// empty.
Elements find_elements(const ReadBytes& read, Range archive, DType dtype, const Dims& shape);

State read_plain_value(const ReadBytes& read, Range archive);

}  // namespace shardmesh::checkpoint::dcp
