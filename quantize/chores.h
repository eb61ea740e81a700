#pragma once

#include "shardmesh/quantize/ledger.h"
#include "shardmesh/quantize/route.h"

namespace shardmesh::quantize {

/// One kind of work on a rectangle of a job, for the devices that hold a plot.
struct Chore {
  const Route& route;
  Work work;
  std::size_t host;  ///< The tensor whose plot it is.
  const Plot& plot;
  bool wide;  ///< Whether the plot is one of the codes, so that the values are staged.
  std::optional<std::size_t> table;  ///< Of magnitudes, on the host's devices.
};

/// Adds the tasks and the shipments for `rect`, in as many rounds as the scratch requires. Where a
/// worker shares memory with those that have or want some codes, it uses theirs; the rest is
/// staged.
void add_chore(const ConversionInputs& inputs, Ledger& ledger, const Chore& chore,
               const Rect& rect);

}  // namespace shardmesh::quantize
