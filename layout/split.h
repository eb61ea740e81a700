#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/core/shape.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// How a dimension's blocks are dealt to the pieces. The sizes are those of 10 on a 2x2 mesh.
enum class SplitRule : std::uint8_t {
  kNested,    ///< PyTorch's: each axis cuts the previous piece into ceil-sized chunks. 3,2,3,2.
  kFlat,      ///< XLA's: one ceil-sized chunk for all pieces. 3,3,3,1.
  kBalanced,  ///< The first pieces take one more than the rest. 3,3,2,2.
  kCyclic,    ///< ScaLAPACK's: of p pieces, piece i mod p has block i.
  kZigzag,    ///< Ring attention's: of 2p equal chunks, piece i has chunks i and 2p-1-i.
};

inline constexpr std::array<std::string_view, 5> kSplitRules = {"nested", "flat", "balanced",
                                                                "cyclic", "zigzag"};

std::string_view name(SplitRule rule);
SplitRule parse_split_rule(std::string_view text);

/// TensorFlow's placeholders for a dimension whose sharding is yet to be chosen.
enum class Wildcard : std::uint8_t {
  kNone,
  kAny,    ///< Describes only; no tensor can have it.
  kMatch,  ///< In the target of a relayout: keep the dimension as it is.
};

/// How one tensor dimension is cut over mesh axes. With no axes, it is not cut.
/// Plain data: Layout's constructor checks it.
struct Split {
  std::vector<std::string> axes;  ///< Major to minor.
  SplitRule rule = SplitRule::kNested;
  Dims sizes;              ///< The size of each piece, in place of the other fields.
  std::int64_t block = 1;  ///< The rule counts whole blocks; only a segment's last may be short.
  Dims segments;           ///< Fused parts, each cut on its own.
  bool repeat = false;     ///< A segment with fewer blocks than pieces repeats them on neighbours.
  Wildcard wildcard = Wildcard::kNone;
  Dims blocks;  ///< One for each segment, in place of `block`.
  /// Each piece's own ascending ranges, in place of the other fields. They hold every index once.
  std::vector<std::vector<Range>> ranges;

  /// Throws InvalidArgument if the fields contradict each other, whatever the mesh.
  void check() const;
  /// Whether only `axes` is set.
  bool has_default_options() const;
  std::int64_t block_of(std::size_t segment) const {
    return blocks.empty() ? block : blocks[segment];
  }
  /// Whether a piece may hold indices that are not consecutive.
  bool scatters() const;
  /// The size of the dimension, if `sizes`, `segments` or `ranges` fix it.
  std::optional<std::int64_t> fixed_size() const;
  /// The short form: "_", "x*y", "x(block=128,segments=4096+512+512)" or "x(ranges=0:2+6:8/2:6)".
  std::string to_string() const;

  bool operator==(const Split&) const = default;
};

/// Reads one of TensorFlow's specs: an axis name, "unsharded", "any" or "match".
Split split_from_spec(std::string_view spec);
/// The reverse, for a split of at most one axis. The result may point into `split`.
std::string_view spec_of(const Split& split);

}  // namespace shardmesh
#pragma GCC visibility pop
