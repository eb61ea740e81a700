#include "shardmesh/checkpoint/sameness.h"

#include <algorithm>
#include <unordered_map>

#include "shardmesh/core/hash.h"

namespace shardmesh::checkpoint {
namespace {

std::vector<std::uintptr_t> addresses_of(const DTensor& tensor) {
  std::vector<std::uintptr_t> addresses;
  for (std::size_t c = 0; c < tensor.num_components(); ++c) {
    if (num_elements(tensor.form()->components[c].form.shape) > 0)
      addresses.push_back(reinterpret_cast<std::uintptr_t>(tensor.storage()[c].data));
  }
  return addresses;
}

bool are_same(const DTensor& a, const DTensor& b) {
  const auto lie_alike = [](const auto& x, const auto& y) {
    return num_elements(x.form.shape) == 0 || x.form == y.form;
  };
  return a.shape() == b.shape() && a.dtype() == b.dtype() && a.layout() == b.layout() &&
         addresses_of(a) == addresses_of(b) &&
         std::ranges::equal(a.form()->components, b.form()->components, lie_alike);
}

}  // namespace

bool has_elements_here(const DTensor& tensor) { return !addresses_of(tensor).empty(); }

std::vector<std::size_t> first_in_same_memory(std::span<const DTensor> tensors) {
  std::unordered_map<std::uint64_t, std::vector<std::size_t>> seen;
  std::vector<std::size_t> firsts;
  for (const DTensor& tensor : tensors) {
    std::size_t& first = firsts.emplace_back(firsts.size());
    const std::vector<std::uintptr_t> addresses = addresses_of(tensor);
    if (addresses.empty()) continue;
    std::vector<std::size_t>& others =
        seen[Hasher().add_all(addresses).add_all(tensor.shape()).value()];
    const auto same =
        std::ranges::find_if(others, [&](std::size_t t) { return are_same(tensors[t], tensor); });
    same != others.end() ? void(first = *same) : others.push_back(first);
  }
  return firsts;
}

}  // namespace shardmesh::checkpoint
