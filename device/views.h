#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "shardmesh/device/number.h"
#include "shardmesh/device/view.h"

#pragma GCC visibility push(default)
/// Other ways to see the memory of DTensors. They copy and send nothing, and serve as sources or as
/// destinations. They follow NumPy, so negative dimensions and indices count from the end. They
/// throw InvalidArgument.
namespace shardmesh {

/// The fused parts of dimension `dim`, such as Q, K and V, each a tensor of its own. They are the
/// `segments` of its split or, where the dimension is whole, of the given `sizes`.
std::vector<DTensor> unfuse(const DTensor& tensor, std::int64_t dim, const Dims& sizes = {});

/// Dimension d of the result is dimension `order[d]` of `tensor`. No order means the reverse one.
DTensor transpose(const DTensor& tensor, const Dims& order = {});
View transpose(const View& view, const Dims& order = {});

/// Python's `start:stop:step`. Ends past those of the dimension are clamped.
struct Slice {
  std::optional<std::int64_t> start;
  std::optional<std::int64_t> stop;
  std::int64_t step = 1;
};
struct NewAxis {};
struct Ellipsis {};
using Index = std::variant<std::int64_t, Slice, NewAxis, Ellipsis>;

/// Basic indexing: `slice(t, {Slice{2, 9, 3}, Ellipsis(), 0})` is `t[2:9:3, ..., 0]`. An integer
/// that is out of range throws OutOfRange.
View slice(const View& view, const std::vector<Index>& indices);

/// In row-major order. One size may be -1, which stands for what the others leave.
View reshape(const View& view, Dims shape);

/// The parts have one dtype, and may lie on any meshes.
View concat(const std::vector<View>& parts, std::int64_t dim = 0);
View stack(const std::vector<View>& parts, std::int64_t dim = 0);

/// `widths` has the elements to add before and after, for each dimension. As a destination, the
/// result drops what is written to them.
View pad(const View& view, const std::vector<std::pair<std::int64_t, std::int64_t>>& widths,
         const Number& value = 0);

/// Element i goes to `i + shift`, and wraps around. No `dim` means all elements, in row-major
/// order.
View roll(const View& view, std::int64_t shift, std::optional<std::int64_t> dim = {});

/// No `dim` means all dimensions.
View flip(const View& view, std::optional<std::int64_t> dim = {});

}  // namespace shardmesh
#pragma GCC visibility pop
