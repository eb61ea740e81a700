#include "shardmesh/checkpoint/planes.h"

#include <algorithm>

#include "shardmesh/checkpoint/companions.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/device/tensor/aliases.h"
#include "shardmesh/device/views.h"

namespace shardmesh::checkpoint {
namespace {

/// The values that a device holds of one batch of stopovers, unless one tensor has more.
constexpr std::int64_t kStopoverElements = std::int64_t{32} << 20;

bool are_its_blocks(const std::vector<quantize::Ruler>& rulers, const Quantized& tensor) {
  const quantize::Blocks blocks(tensor.shape(), tensor.format().block, tensor.format().segments);
  const auto is_by_index = [](const quantize::Ruler& ruler) { return ruler.longest() == 1; };
  return std::all_of(rulers.begin(), rulers.end() - 2, is_by_index) &&
         rulers.end()[-2] == blocks.rows && rulers.back() == blocks.columns;
}

DTensor edges_of(const Quantized& tensor, const Streams& streams, Device& device) {
  const quantize::Blocks blocks(tensor.shape(), tensor.format().block, tensor.format().segments);
  const auto edges = std::make_shared<Dims>();
  for (const quantize::Ruler* ruler : {&blocks.rows, &blocks.columns}) {
    for (std::int64_t block = 0; block < ruler->num_blocks(); ++block)
      edges->push_back(ruler->start_of(block));
    edges->push_back(ruler->size());
  }
  const Layout& layout = tensor.layout();
  return device.distribute(
      Tensor(edges->data(), DType::kInt64, {{std::ssize(*edges)}}, edges),
      layout.is_single_device() ? layout : Layout::replicated(layout.mesh(), 1),
      {.streams = streams});
}

/// The plane as the file has it: perhaps as uint8, and without dimensions of size 1.
View shaped_like(const DTensor& plane, const StoredTensor& stored) {
  const DTensor typed = stored.dtype == DType::kUInt8 ? alias_as(plane, DType::kUInt8) : plane;
  return stored.shape == plane.shape() ? View(typed) : reshape(typed, stored.shape);
}

/// Empty if the stored scales can fill those of `out`.
std::string find_mismatch(const StoredTensor& codes, const Scaling& scaling, const Quantized& out) {
  const QuantizedFormat& format = out.format();
  const DType scales =
      scaling.scales->dtype == DType::kUInt8 ? DType::kFloat8E8M0FNU : scaling.scales->dtype;
  if (scaling.packing != format.packing() ||
      (scaling.packing == 1 && codes.dtype != format.code_dtype()))
    return fmt::format("its codes are {}", scaling.packing == 2 ? "FP4" : name(codes.dtype));
  if (scales != format.scale_dtype &&
      (!is_float(scales) || size_of(scales) > 2 || format.scale_dtype != DType::kFloat32))
    return fmt::format("its scales are {}", name(scales));
  if (!are_its_blocks(scaling.blocks, out)) {
    return fmt::format(
        "its scales, of shape {}, are for other blocks, of up to {}",
        to_string(scaling.scales->shape),
        to_string({scaling.blocks.end()[-2].longest(), scaling.blocks.back().longest()}));
  }
  if (scaling.global_divides)
    return "it has the reciprocal of a global scale, which would be rounded";
  if (scaling.global != nullptr &&
      num_elements(scaling.global->shape) != num_elements(out.planes()[2].shape()))
    return "its matrices share one global scale";
  return "";
}

/// Whole blocks of rows, dealt to all of the devices.
Layout spread_layout(const View& out) {
  const Layout& layout = out.tensors()[0].layout();
  if (layout.is_single_device()) return layout;
  std::vector<Split> splits(out.shape().size());
  if (splits.size() >= 2) {
    splits.end()[-2] = {.axes = layout.mesh().dim_names(),
                        .block = std::max<std::int64_t>(out.quantized()[0].format().block[0], 1)};
    if (splits.end()[-2].axes.empty()) splits.end()[-2] = {};
  }
  return {splits, layout.mesh()};
}

}  // namespace

NamedTensors planes_to_save(const std::string& name, const Quantized& tensor,
                            const Streams& streams, Device& device) {
  const QuantizedFormat& format = tensor.format();
  const bool by_block =
      format.kind == QuantizedKind::kFp8 && format.block != kByChannel && format.block != kByTensor;
  NamedTensors planes = {
      {name, tensor.codes()},
      {name + std::string(by_block ? kBlockScaleSuffix : kScaleSuffix), tensor.scales()}};
  if (const auto global = tensor.global_scale())
    planes.emplace(name + std::string(kGlobalScaleSuffix), *global);
  const auto implied = implied_blocks(tensor.shape(), tensor.scales().shape(), format);
  if (implied && are_its_blocks(*implied, tensor)) return planes;
  if (tensor.scales().shape() != quantize::scales_shape(tensor.shape(), format)) {
    fail(
        "save: the scales of {} have shape {}, which would not tell their blocks; give them shape "
        "{}",
        quote(name), to_string(tensor.scales().shape()),
        to_string(quantize::scales_shape(tensor.shape(), format)));
  }
  planes.emplace(name + std::string(kEdgesSuffix), edges_of(tensor, streams, device));
  return planes;
}

NamedViews planes_to_load(const Catalog& catalog, const std::string& name, const Quantized& out) {
  const auto [codes, dtype, scaling] = reading_as("load", catalog, name, DType::kFloat32);
  const std::string mismatch = scaling
                                   ? find_mismatch(*codes, *scaling, out)
                                   : fmt::format("its codes are {}", shardmesh::name(codes->dtype));
  if (!scaling || !mismatch.empty()) {
    fail(
        "load: tensor {} cannot go into {} unchanged, because {}; give a destination of its "
        "format, or "
        "load it with a dtype and quantise that",
        quote(name), out.format().to_string(), mismatch);
  }
  NamedViews planes = {{codes->name, shaped_like(out.codes(), *codes)},
                       {scaling->scales->name, shaped_like(out.scales(), *scaling->scales)}};
  if (scaling->global != nullptr)
    planes.emplace(scaling->global->name, shaped_like(out.planes()[2], *scaling->global));
  return planes;
}

View stopover_for(const Catalog& catalog, const std::string& name, const View& out,
                  const Streams& streams) {
  const StoredTensor& stored = *find_stored(catalog, name);
  const Layout layout =
      out.as_quantized() != nullptr ? out.as_quantized()->layout() : spread_layout(out);
  if (scales_of(catalog, stored).empty())
    return default_device().empty(out.shape(), stored.dtype, layout, streams);
  QuantizedFormat format = out.quantized()[0].format();
  format.segments = {};
  return empty_quantized(out.shape(), layout, format, streams);
}

std::vector<std::vector<std::string>> batches_of_stopovers(const NamedViews& outs) {
  std::vector<std::vector<std::string>> groups;
  std::map<const DTensor*, std::size_t> by_tensor;
  for (const auto& [name, out] : outs) {
    const auto [found, added] =
        by_tensor.try_emplace(out.quantized()[0].planes().data(), groups.size());
    (added ? groups.emplace_back() : groups[found->second]).push_back(name);
  }
  std::vector<std::vector<std::string>> batches;
  std::int64_t held = kStopoverElements;
  for (const std::vector<std::string>& group : groups) {
    std::int64_t more = 0;
    for (const std::string& name : group) {
      const View& out = outs.at(name);
      more += ceil_div(num_elements(out.shape()), out.tensors()[0].layout().mesh().size());
    }
    if (batches.empty() || held + more > kStopoverElements) {
      batches.emplace_back();
      held = 0;
    }
    held += more;
    batches.back().insert(batches.back().end(), group.begin(), group.end());
  }
  return batches;
}

}  // namespace shardmesh::checkpoint
