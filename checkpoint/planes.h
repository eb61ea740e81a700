#pragma once

#include <string>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/checkpoint.h"

/// Pairs the codes and scales of a Quantized with the tensors of a checkpoint.
namespace shardmesh::checkpoint {

/// The tensors that stand for `tensor`, by their stored names.
NamedTensors planes_to_save(const std::string& name, const Quantized& tensor,
                            const Streams& streams, Device& device);

/// Where the stored codes of that name and their scales go. Throws InvalidArgument unless they
/// have the format and the blocks of `out`.
NamedViews planes_to_load(const Catalog& catalog, const std::string& name, const Quantized& out);

/// A *stopover* is a tensor, plain or quantised as the stored one is, from which a copy fills a
/// destination that cannot be read into: one that is to be quantised, or a view of a quantised one.
View stopover_for(const Catalog& catalog, const std::string& name, const View& out,
                  const Streams& streams);

/// The names of `outs`, in batches whose stopovers take little memory. Views of one tensor stay
/// together, since they may share blocks.
std::vector<std::vector<std::string>> batches_of_stopovers(const NamedViews& outs);

}  // namespace shardmesh::checkpoint
