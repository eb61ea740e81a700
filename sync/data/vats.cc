#include "shardmesh/sync/data/vats.h"

#include <map>

#include "shardmesh/checkpoint/copies.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/device/exec/engine.h"
#include "shardmesh/device/exec/resources.h"
#include "shardmesh/device/tensor/whole.h"
#include "shardmesh/plan/mosaic.h"
#include "shardmesh/quantize/blocks.h"

namespace shardmesh::sync {
namespace {

using quantize::Ruler;

constexpr std::string_view kOperation = "Subscriber";
constexpr std::int64_t kVatAlignment = 256;

/// A part, and the number of a quantised tensor among its view's.
using Use = std::pair<NamedPart, std::size_t>;

std::vector<Ruler> rulers_of(const Dims& shape, const BlockShape& block, const FusedParts& parts) {
  std::vector<Ruler> rulers;
  const std::size_t rows = shape.size() - 2;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    rulers.push_back(d < rows ? Ruler(shape[d], 1)
                              : Ruler(shape[d], block[d - rows], parts[d - rows]));
  }
  return rulers;
}

/// Adds to `outer` the values whose scales a component of `plane` holds. The plane may lack
/// dimensions of size 1, or have more.
void add_scaled(const DTensor& plane, std::size_t c, const std::vector<Ruler>& rulers,
                ShardRanges& outer) {
  const ShardRanges held = plane.layout().shard_ranges(plane.shape(), plane.position(c));
  if (num_elements(plane.form()->components[c].form.shape) == 0) return;
  for (std::size_t d = 0, next = 0; d < rulers.size(); ++d) {
    const Ruler& ruler = rulers[d];
    if (ruler.num_blocks() == 1) {
      outer[d].push_back({0, ruler.size()});
      continue;
    }
    while (plane.shape()[next] == 1) ++next;
    for (const Range blocks : held[next++])
      outer[d].push_back({ruler.start_of(blocks.start), ruler.start_of(blocks.stop)});
  }
}

void join_ranges(std::vector<Range>& ranges) {
  std::ranges::sort(ranges, {}, &Range::start);
  std::vector<Range> joined;
  for (const Range range : ranges) {
    if (joined.empty() || joined.back().stop < range.start) joined.push_back(range);
    joined.back().stop = std::max(joined.back().stop, range.stop);
  }
  ranges = std::move(joined);
}

/// How many indices of `ranges` lie in each fused part that has any.
Dims parts_within(const std::vector<Range>& ranges, const Ruler& ruler) {
  Dims parts;
  std::int64_t end = 0;
  for (Range range : ranges) {
    for (; !range.empty(); range.start = end) {
      if (range.start >= end) parts.push_back(0);
      end = ruler.end_of_part(range.start);
      parts.back() += std::min(end, range.stop) - range.start;
    }
  }
  return parts;
}

Dims local_shape(const ShardRanges& ranges) {
  Dims shape(ranges.size());
  for (std::size_t d = 0; d < ranges.size(); ++d) {
    for (const Range range : ranges[d]) shape[d] += range.size();
  }
  return shape;
}

/// The narrowest dtype that loses nothing of what would be quantised.
DType staging_dtype(const std::vector<Use>& uses, const Catalogue& published, DType precision) {
  if (precision == DType::kBFloat16) return precision;
  const auto all_are = [&](DType dtype) {
    return std::ranges::all_of(uses, [&](const Use& use) {
      const int form = find_form(published, *use.first.name);
      return form >= 0 && published.forms(form).dtype() == static_cast<int>(dtype);
    });
  };
  for (const DType narrow : {DType::kBFloat16, DType::kFloat16}) {
    if (all_are(narrow)) return narrow;
  }
  return DType::kFloat32;
}

}  // namespace

struct Vats::Vat {
  /// A dense array in staging, of some ranges of the values or of a plane.
  struct Array {
    Dims whole;
    ShardRanges ranges;
    DType dtype;
    std::int64_t offset = -1;  ///< Negative for a plane that is written in place.
  };

  Vat(const Quantized& tensor, std::size_t component, const std::vector<Use>& uses, DType dtype);

  /// The component that array 1 or a later one stands for.
  Tensor plane(std::size_t array) const { return tensor.planes()[array - 1].component(component); }
  Memory memory() const { return plane(1).memory(); }

  const Quantized& tensor;
  std::size_t component;
  const std::vector<Use>& uses;
  std::vector<Array> arrays;  ///< The values, and then each plane. None if it holds nothing.
  FusedParts segments;
  std::int64_t bytes = 0;
  std::int64_t offset = 0;
};

Vats::Vat::Vat(const Quantized& tensor, std::size_t component, const std::vector<Use>& uses,
               DType dtype)
    : tensor(tensor), component(component), uses(uses) {
  const Dims& shape = tensor.shape();
  const QuantizedFormat& format = tensor.format();
  if (num_elements(shape) == 0) return;
  const std::vector<Ruler> rulers = rulers_of(shape, format.block, format.segments);
  ShardRanges outer(shape.size());
  add_scaled(tensor.scales(), component, rulers, outer);
  if (format.has_global_scale())
    add_scaled(tensor.planes()[2], component, rulers_of(shape, kByTensor, {}), outer);
  if (outer[0].empty()) return;

  ShardRanges blocks(shape.size());
  for (std::size_t d = 0; d < shape.size(); ++d) {
    join_ranges(outer[d]);
    for (const Range range : outer[d]) blocks[d].push_back(rulers[d].blocks_over(range));
    if (d + 2 >= shape.size()) segments[d + 2 - shape.size()] = parts_within(outer[d], rulers[d]);
  }
  ShardRanges codes = outer;
  for (Range& range : codes.back())
    range = {range.start / format.packing(), range.stop / format.packing()};
  arrays = {{shape, outer, dtype},
            {tensor.codes().shape(), codes, format.code_dtype()},
            {quantize::scales_shape(shape, format), blocks, format.scale_dtype}};
  if (format.has_global_scale()) {
    arrays.push_back(
        {quantize::global_scale_shape(shape), {outer.begin(), outer.end() - 2}, DType::kFloat32});
  }
  for (std::size_t a = 0; a < arrays.size(); ++a) {
    Array& array = arrays[a];
    const Dims sizes = local_shape(array.ranges);
    if (a > 0 && num_elements(sizes) == num_elements(plane(a).shape())) continue;
    array.offset = bytes;
    bytes += round_up(num_elements(sizes) * size_of(array.dtype), kVatAlignment);
  }
}

Vats::Vats(std::span<const NamedPart> parts, const Catalogue& published, std::int64_t max_scratch,
           std::vector<Want>& wants) {
  std::vector<std::vector<Use>> by_tensor;
  std::map<const DTensor*, std::size_t> numbers;  // Copies of a Quantized share their planes.
  for (const NamedPart& named : parts) {
    for (std::size_t t = 0; t < named.part->view.quantized().size(); ++t) {
      const auto [entry, is_new] =
          numbers.try_emplace(named.part->view.quantized()[t].planes().data(), by_tensor.size());
      if (is_new) by_tensor.emplace_back();
      by_tensor[entry->second].emplace_back(named, t);
    }
  }

  std::map<Memory, std::vector<Vat>> by_memory;
  for (const std::vector<Use>& uses : by_tensor) {
    const Quantized& tensor = uses[0].first.part->view.quantized()[uses[0].second];
    const DType dtype = staging_dtype(uses, published, tensor.format().precision);
    for (std::size_t c = 0; c < tensor.codes().num_components(); ++c) {
      Vat vat(tensor, c, uses, dtype);
      if (!vat.arrays.empty()) by_memory[vat.memory()].push_back(std::move(vat));
    }
  }

  for (auto& [memory, vats] : by_memory) {
    std::int64_t used = 0;
    std::int64_t most = 0;
    for (Vat& vat : vats) {
      vat.offset = used + vat.bytes > max_scratch ? 0 : used;
      used = vat.offset + vat.bytes;
      most = std::max(most, used);
    }
    const auto buffer = std::make_shared<Buffer>(
        memory, most, Engine::of(device_).resources()->allocator, backend(memory).queue({}));
    const Tensor staging(buffer, buffer->data(), DType::kUInt8, {{most}, {1}, memory}, 0);
    for (const Vat& vat : vats) {
      if (vat.offset == 0) rounds_.push_back({memory});
      for_name(kOperation, *vat.uses[0].first.name, [&] { add(vat, staging, wants); });
    }
  }
  for (Round& round : rounds_)
    round.transfer.emplace(round.values, round.quantized, PlanOptions(), device_);
}

Vats::~Vats() = default;

void Vats::add(const Vat& vat, const Tensor& staging, std::vector<Want>& wants) {
  const std::shared_ptr<const Session> session = Session::current();
  Round& round = rounds_.back();
  std::vector<DTensor> local;
  for (const Vat::Array& array : vat.arrays) {
    if (array.offset < 0) {
      local.push_back(on_own_device(kOperation, *session, vat.plane(local.size())));
      continue;
    }
    const Dims sizes = local_shape(array.ranges);
    char* const data = static_cast<char*>(staging.data()) + vat.offset + array.offset;
    const Regions placed = checkpoint::regions_of(array.ranges, array.whole);
    if (local.empty()) {
      std::int64_t missing = num_elements(sizes);
      for (const auto& [named, number] : vat.uses) {
        Want& want =
            wants.emplace_back(Want{{*named.name, named.part->shape, array.dtype}, num_rounds()});
        append_pieces(*named.part, number, placed, data, array.dtype, round.memory,
                      want.holding.pieces);
        for (const Piece& piece : want.holding.pieces)
          missing -= num_elements(sizes_of(piece.extent));
      }
      if (missing != 0) {
        fail(
            "it is only some of a quantised tensor, whose blocks are written whole; subscribe to "
            "the rest of that tensor too");
      }
    } else {
      const DTensor& plane = vat.tensor.planes()[local.size() - 1];
      const Tensor held = vat.plane(local.size());
      Regions met;
      for (const Region& to : component_regions(plane.layout(), plane.shape(),
                                                plane.position(vat.component), held.strides())) {
        for (const Region& from : placed) compose(from.reversed(), to, met);
      }
      const std::int64_t element = size_of(array.dtype);
      for (const Region& region : met) {
        Span from{{}, {}, data + region.from * element, array.dtype};
        Span to{{}, {}, static_cast<char*>(held.data()) + region.to * element, array.dtype};
        for (const Region::Axis& axis : region.axes) {
          from.sizes.push_back(axis.size);
          from.strides.push_back(axis.from * element);
          to.strides.push_back(axis.to * element);
        }
        round.to_planes.add(from, to);
      }
    }
    const TensorForm form{sizes, dense_strides(sizes), round.memory};
    local.push_back(
        on_own_device(kOperation, *session, Tensor(staging.buffer(), data, array.dtype, form, 0)));
  }

  const QuantizedFormat& format = vat.tensor.format();
  const QuantizedOptions options{format.block,  format.scale_dtype, format.power_of_two,
                                 format.recipe, format.precision,   vat.segments};
  round.values.emplace_back(local[0]);
  round.quantized.emplace_back(
      Quantized(local[1], local[2], name(format.kind), options,
                format.has_global_scale() ? std::optional(local[3]) : std::nullopt));
}

void Vats::quantize(std::uint32_t round, const std::function<Porter&(Memory)>& porter_of) {
  Round& work = rounds_.at(round - 1);
  Porter& porter = porter_of(work.memory);
  porter.finish([&] {
    work.transfer->run(porter.streams());
    work.to_planes.run(work.memory, porter.queue());
  });
}

bool Vats::plan_bypass(std::span<const Inflow> inflows) {
  bypass_.reset();
  const auto is_simple = [&](const Round& round) {
    return round.to_planes.empty() && round.memory == rounds_[0].memory;
  };
  if (!std::ranges::all_of(rounds_, is_simple)) return false;
  struct Sources {
    std::vector<DTensor> tensors;
    std::vector<Mosaic::Patch> patches;
  };
  const auto start_of = [](const View& values) {
    return static_cast<const char*>(values.tensors()[0].storage()[0].data);
  };
  const auto in_elements = [](Dims strides, DType dtype) {
    for (std::int64_t& stride : strides) stride /= size_of(dtype);
    return strides;
  };
  const std::shared_ptr<const Session> session = Session::current();
  std::map<std::pair<const View*, const View*>, Sources> by_vat;  // Its values, and their codes.
  for (const auto& [number, from, published, to] : inflows) {
    const Round& round = rounds_.at(number - 1);
    const auto values = std::prev(std::ranges::upper_bound(round.values, to.data, {}, start_of));
    const View& codes = round.quantized[values - round.values.begin()];
    Sources& sources = by_vat[{&*values, &codes}];
    const bool is_rounded_anyway =
        published == codes.as_quantized()->format().precision && published == DType::kBFloat16;
    if ((from.dtype != published && !is_rounded_anyway) || size_of(from.dtype) == 1 ||
        (!sources.tensors.empty() && sources.tensors[0].dtype() != from.dtype)) {
      return false;
    }
    Region region{0, (to.data - start_of(*values)) / size_of(to.dtype)};
    const Dims dense = dense_strides(from.sizes);
    const Dims steps = in_elements(to.strides, to.dtype);
    for (std::size_t d = 0; d < dense.size(); ++d)
      region.axes.push_back({from.sizes[d], dense[d], steps[d]});
    region.simplify();
    sources.patches.push_back({std::move(region), sources.tensors.size()});
    const TensorForm form{from.sizes, in_elements(from.strides, from.dtype), round.memory};
    sources.tensors.push_back(
        on_own_device(kOperation, *session, Tensor(from.data, from.dtype, form)));
  }
  std::vector<View> values;
  std::vector<View> codes;
  for (auto& [vat, sources] : by_vat) {
    values.emplace_back(std::move(sources.tensors),
                        Mosaic(vat.first->shape(), std::move(sources.patches)));
    codes.push_back(*vat.second);
  }
  bypass_.emplace(std::move(values), std::move(codes), PlanOptions(), device_);
  return true;
}

void Vats::bypass(const std::function<Porter&(Memory)>& porter_of) {
  const Porter& porter = porter_of(rounds_[0].memory);
  porter.finish([&] { bypass_->run(porter.streams()); });
}

}  // namespace shardmesh::sync
