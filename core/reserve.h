#pragma once

#include <cstddef>
#include <vector>

namespace shardmesh {

/// Has the kernel map these bytes in one call, which costs a fraction of a fault for each page.
/// It does nothing for a few pages, or on kernels before 5.14.
void map_ahead(void* start, std::size_t bytes);

/// Reserves room in an empty vector that is about to be filled.
template <class T>
void reserve_to_fill(std::vector<T>& values, std::size_t count) {
  values.reserve(count);
  map_ahead(values.data(), count * sizeof(T));
}

}  // namespace shardmesh
