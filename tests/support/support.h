#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "shardmesh/core/error.h"
#include "shardmesh/layout/layout.h"
#include "shardmesh/plan/region.h"

namespace shardmesh::testing {

/// The message of the `E` that `call` throws; empty if it throws none.
template <class E = InvalidArgument>
std::string error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const E& error) {
    return error.what();
  }
  return "";
}

/// Expects `statement` to throw an InvalidArgument whose message holds `text`.
#define EXPECT_REFUSED(statement, text)             \
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, text, \
                      ::shardmesh::testing::error_of([&] { statement; }))

/// Seeded draws of meshes and layouts.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  /// From `low` to `high`, both included.
  std::int64_t between(std::int64_t low, std::int64_t high);
  bool one_in(std::int64_t n) { return between(1, n) == 1; }
  Dims permutation(std::int64_t n);

  /// Up to three axes, with at most `most_devices` devices in all.
  std::vector<MeshAxis> axes(std::int64_t most_devices);
  /// Uses every Split field, and any of `reductions` as a pending one.
  Layout layout(const Mesh& mesh, const Dims& shape, const std::vector<Reduction>& reductions);
  /// A shape with `total` elements in all, which is 1 or more.
  Dims factors(std::int64_t total);
  /// Any steps that keep its elements distinct on both sides, and below these counts.
  Region region(std::int64_t from, std::int64_t to);

 private:
  Dims parts(std::int64_t total, std::int64_t count);

  std::mt19937_64 engine_;
};

/// The row-major global index of each element of a shard, in local order.
Dims global_indices(const Layout& layout, const Dims& shape, std::int64_t position);

/// Each pair of a region, from its `to` to its `from`.
std::map<std::int64_t, std::int64_t> pairs_of(const Regions& regions);

}  // namespace shardmesh::testing
