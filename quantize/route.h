#pragma once

#include <optional>
#include <vector>

#include "shardmesh/quantize/conversion_plan.h"

namespace shardmesh::quantize {

/// Where a job's work is done.
///
/// Work is *narrow* when the devices of the plain tensor do it, so that codes travel. The rest is
/// *wide*: the devices of the codes do it, and values travel. Rows 0:200 and 200:400 of a source,
/// in blocks of 128, make 0:128 and 256:400 narrow, and 128:256 wide.
///
/// A job is *measured* if a first pass finds the largest magnitudes, which the devices exchange.
/// Then a device can encode any part of a block, and nothing need be wide.
struct Route {
  /// Throws InvalidArgument, naming the operation, if the job writes part of a block.
  Route(const ConversionInputs& inputs, const Job& job);

  /// The plots of a share whose work may be narrow.
  struct Narrow {
    std::size_t tensor;
    Plots plots;
  };

  const Job& job;
  Blocks blocks;
  Plots codes;  ///< By the byte.
  Plots scales;
  std::optional<Plots> global_scales;
  Rects written;  ///< Empty when dequantising.

  std::vector<Narrow> narrow;
  Rects wide;
  /// Those that wide work exchanges values with.
  std::vector<const Share*> wide_shares;

  /// Set if there is a first pass: the blocks that it measures. For nvfp4 they are the matrices.
  std::optional<Blocks> gauge;
  bool is_measured() const { return gauge && !job.coded.format.has_global_scale(); }

  /// A rectangle of the codes' bytes as one of values, and the bytes that hold some values.
  Rect values_in(Rect bytes) const;
  Rect bytes_of(Rect values) const;

 private:
  void route_quantizing(const ConversionInputs& inputs);
  void route_dequantizing(const ConversionInputs& inputs);
};

/// The elements that the `to` sides of `regions` name.
Rects rects_of(const Regions& regions, const Stack& stack);

/// Throws InvalidArgument, naming `operation`, unless `rects` are made of whole blocks.
void check_whole_blocks(std::string_view operation, const Rects& rects, const Coded& coded);

}  // namespace shardmesh::quantize
