#include "shardmesh/device/exec/moves.h"

#include <array>
#include <optional>

#include "shardmesh/plan/strands.h"
#include "shardmesh/runtime/backend.h"

namespace shardmesh {
namespace {

/// By the kernel, so that a constant rounds as the elements beside it do.
Fill cast(Fill fill, DType from, DType to) {
  if (from == to) return fill;
  Fill result{};
  const std::array<void*, 2> bases = {fill.data(), result.data()};
  const BoxOp op{
      {std::ssize(result) / size_of(to)}, {{{0, 0}, {0}}}, {{{1, 0}, {size_of(to)}}}, from, to};
  backend(Memory::host()).compile({op}, bases, Pointers::kFixed)->run(bases, nullptr);
  return result;
}

bool keeps_every_index(const Move& move, const Mapping& mapping) {
  return move.shape == mapping.shape && mapping.regions.size() == 1 &&
         mapping.regions[0] == Mosaic::whole(move.shape).patches()[0].region;
}

}  // namespace

std::vector<Leg> legs_between(std::string_view operation, BoundEnd from, BoundEnd to) {
  std::vector<Leg> legs;
  if (from.mosaic == nullptr && to.mosaic == nullptr) {
    auto& [shape, side] = from.tensors[0];
    legs.push_back({{std::move(shape), std::move(side), std::move(to.tensors[0].side)}, 0, 0});
    return legs;
  }
  const DType dtype = from.tensors[0].side.dtype;
  check_castable(operation, dtype, to.tensors[0].side.dtype);
  std::optional<Mosaic> whole;
  const auto mosaic_of = [&](const BoundEnd& end) -> const Mosaic& {
    return end.mosaic != nullptr ? *end.mosaic : whole.emplace(Mosaic::whole(end.tensors[0].shape));
  };
  std::vector<Passage> passages = passages_between(mosaic_of(from), mosaic_of(to));
  if (passages.empty() || passages[0].fill) passages.insert(passages.begin(), {0, 0});
  for (Passage& passage : passages) {
    const BoundEnd::Tensor& out = to.tensors[passage.to];
    const BoundEnd::Tensor& in = passage.fill ? out : from.tensors[passage.from];
    Move move{in.shape, in.side, out.side};
    Mapping mapping{out.shape, std::move(passage.regions)};
    if (passage.fill) {
      mapping.fill = cast(*passage.fill, dtype, out.side.dtype);
      for (Region& region : mapping.regions) region = region.reversed().with_itself();
    }
    if (passage.fill || !keeps_every_index(move, mapping)) move.mapping = std::move(mapping);
    legs.push_back({std::move(move), passage.fill ? passage.to : passage.from, passage.to});
  }
  return legs;
}

std::int64_t elements_written(const Move& move, const std::vector<std::int64_t>& positions) {
  if (positions.empty()) return 0;
  const Tilings tilings{Tiling::of_source(move), Tiling::of_destination(move)};
  const std::vector<Load> loads = count_loads(move, tilings)[kTo];
  double elements = 0;
  for (const std::int64_t position : positions) {
    std::int64_t first = 0;
    for (const Partition& dim : tilings[kTo].dims) first += dim.position_of(dim.piece_of(position));
    elements += loads[first].elements;
  }
  return static_cast<std::int64_t>(elements);
}

}  // namespace shardmesh
