// Moves a matrix from rows to columns on four CPU devices, and checks every element.

#include <iostream>
#include <numeric>
#include <vector>

#include "shardmesh/device/shardmesh.h"

namespace sm = shardmesh;

int main() try {
  const sm::Mesh mesh = sm::create_mesh({{"x", 4}});
  const sm::Layout rows = sm::Layout::from_specs({"x", "unsharded"}, mesh);
  const sm::Layout columns = sm::Layout::from_specs({"unsharded", "x"}, mesh);

  const sm::Dims shape{10, 7};
  std::vector<float> values(sm::num_elements(shape));
  std::iota(values.begin(), values.end(), 0.0F);
  const sm::Tensor whole(values.data(), sm::DType::kFloat32, {.shape = shape});

  const sm::DTensor moved = sm::relayout(sm::distribute(whole, rows), columns);
  std::cout << sm::plan(shape, moved.dtype(), rows, columns).to_string() << '\n';

  int wrong = 0;
  for (std::size_t c = 0; c < moved.num_components(); ++c) {
    const sm::Tensor shard = moved.component(c);
    const sm::Range held = columns.shard_ranges(shape, moved.position(c))[1][0];
    const auto* element = static_cast<const float*>(shard.data());
    for (std::int64_t i = 0; i < shape[0]; ++i) {
      for (std::int64_t j = held.start; j < held.stop; ++j) {
        wrong += *element++ != values[i * shape[1] + j] ? 1 : 0;
      }
    }
    std::cout << shard.device() << " holds columns " << held.start << " to " << held.stop << '\n';
  }
  std::cout << wrong << " elements are wrong\n";
  return wrong == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
