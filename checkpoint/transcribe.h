#pragma once

#include <functional>
#include <string>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/state/naming.h"
#include "shardmesh/core/fail.h"

/// What the calls that work from files alone share.
namespace shardmesh::checkpoint {

/// Returns `work(catalog)`, and starts the message of a CheckpointError with the operation.
template <class Work>
auto with_catalog(std::string_view operation, const std::string& path,
                  const CheckpointOptions& options, bool with_values, Work work) {
  check_path(operation, path);
  try {
    return work(open_as_named(path, Naming(operation, options), with_values));
  } catch (const CheckpointError& error) {
    fail<CheckpointError>("{}: {}", operation, error.what());
  }
}

std::vector<std::size_t> all_files(const Catalog& catalog);

/// Copies some bytes of a tensor that is made in another way, or returns false.
using Substitute = std::function<bool(const std::string& name, Range bytes, char* to)>;

/// Writes all the files of `to`, whose tensors `from` has, through one buffer.
void transcribe(std::string_view operation, std::string_view label, const Catalog& from,
                Catalog& to, const CheckpointOptions& options, const Substitute& substitute = {});

}  // namespace shardmesh::checkpoint
