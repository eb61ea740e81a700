#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/checkpoint/work.h"

/// Checks what a load is asked for against what is stored. Errors are InvalidArgument.
namespace shardmesh::checkpoint {

inline constexpr std::string_view kLoad = "load";

/// Starts an error about one tensor.
std::string subject(std::string_view name);

/// Throws for the first of some names that the checkpoint lacks.
[[noreturn]] void refuse_missing(const Catalog& catalog, const std::string& path,
                                 const std::string& name, std::string_view kind,
                                 std::size_t others);

/// A new tensor for a stored one.
DTensor allocate(const Catalog& catalog, const std::string& name, const Layout& layout,
                 const CheckpointOptions& options, Device& device);

/// For names that are stored.
void check_destinations(const Catalog& catalog, const std::string& path, const NamedViews& outs,
                        const CheckpointOptions& options);

/// Adds to `outs`, which must lack their names.
void add_outs(NamedViews& outs, const NamedViews& more);

/// Of destinations that are the same memory, it leaves one that is stored, if any is. It reads
/// stored ones that may differ, and throws if they do.
void drop_tied(const Catalog& catalog, const std::string& path, NamedViews& outs,
               const Advance& advance);

}  // namespace shardmesh::checkpoint
