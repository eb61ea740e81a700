#pragma once

#include "shardmesh/core/error.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// A checkpoint's files cannot be read or written, or are damaged. A job stays usable.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

}  // namespace shardmesh
#pragma GCC visibility pop
