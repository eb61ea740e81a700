#include "shardmesh/device/quantized.h"

#include "shardmesh/core/batch_error.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/device/exec/request.h"
#include "shardmesh/device/tensor/aliases.h"
#include "shardmesh/quantize/blocks.h"
#include "shardmesh/quantize/plane_layouts.h"

namespace shardmesh {
namespace {

/// Gives bytes the dtype that they stand for. Frameworks without that dtype store them as uint8.
DTensor retyped(const DTensor& tensor, DType dtype) {
  return tensor.dtype() == DType::kUInt8 && is_opaque(dtype) ? alias_as(tensor, dtype) : tensor;
}

void check_dtype(std::string_view noun, const DTensor& tensor, DType dtype,
                 const QuantizedFormat& format) {
  if (tensor.dtype() == dtype) return;
  fail("Quantized: the {} of {} must be {}, not {}", noun, name(format.kind), name(dtype),
       name(tensor.dtype()));
}

void settle_segments(QuantizedFormat& format, const QuantizedOptions& options, const Layout& layout,
                     std::size_t rank) {
  if (!options.segments) format.segments = quantize::fused_parts_of(layout, rank);
}

}  // namespace

struct Quantized::State {
  Dims shape;
  Layout layout;
  QuantizedFormat format;
  std::vector<DTensor> planes;
};

Quantized::Quantized(const DTensor& codes, const DTensor& scales, std::string_view kind,
                     const QuantizedOptions& options, const std::optional<DTensor>& global_scale) {
  constexpr std::string_view kOperation = "Quantized";
  const DTensor typed_scales = retyped(scales, DType::kFloat8E8M0FNU);
  QuantizedOptions found = options;
  found.scale_dtype = options.scale_dtype.value_or(typed_scales.dtype());
  QuantizedFormat format = QuantizedFormat::of(kOperation, kind, found);
  std::vector planes = {retyped(codes, format.code_dtype()), typed_scales};
  check_dtype("codes", planes[0], format.code_dtype(), format);
  check_dtype("scales", planes[1], format.scale_dtype, format);
  if (global_scale.has_value() != format.has_global_scale()) {
    fail("{}: {} has {} global scale; {}", kOperation, kind, global_scale ? "no" : "a",
         global_scale ? "leave global_scale out" : "give it as global_scale");
  }
  if (!codes.layout().partial().axes.empty()) {
    fail("{}: the codes have the partial layout {}, but codes cannot be summed", kOperation,
         codes.layout().summary());
  }

  Dims shape = codes.shape();
  if (shape.size() < 2) quantize::check_quantized_shape(kOperation, shape, format);
  shape.back() *= format.packing();
  const Layout layout = quantize::layout_of_values(shape, codes.layout(), format);
  settle_segments(format, options, layout, shape.size());
  quantize::check_quantized_shape(kOperation, shape, format);
  quantize::check_scales(kOperation, shape, layout, format.block, format.segments,
                         {"scales", scales.shape(), scales.layout()});
  if (global_scale) {
    check_dtype("global scale", planes.emplace_back(*global_scale), DType::kFloat32, format);
    quantize::check_scales(kOperation, shape, layout, kByTensor, {},
                           {"global scales", global_scale->shape(), global_scale->layout()});
  }
  state_ = std::make_shared<const State>(State{shape, layout, format, std::move(planes)});
}

const Dims& Quantized::shape() const { return state_->shape; }
const Layout& Quantized::layout() const { return state_->layout; }
const QuantizedFormat& Quantized::format() const { return state_->format; }
std::span<const DTensor> Quantized::planes() const { return state_->planes; }

std::optional<DTensor> Quantized::global_scale() const {
  return format().has_global_scale() ? std::optional(planes()[2]) : std::nullopt;
}

std::string Quantized::to_string() const {
  return fmt::format("Quantized(shape={}, format={}, layout={})", shardmesh::to_string(shape()),
                     format().to_string(), layout().summary());
}

Quantized empty_quantized(const Dims& shape, const Layout& layout, std::string_view kind,
                          const QuantizedOptions& options, const Streams& streams, Device& device) {
  QuantizedFormat format = QuantizedFormat::of("empty_quantized", kind, options);
  layout.check_shape("empty_quantized", shape);
  settle_segments(format, options, layout, shape.size());
  return empty_quantized(shape, layout, format, streams, device);
}

Quantized empty_quantized(const Dims& shape, const Layout& layout, const QuantizedFormat& format,
                          const Streams& streams, Device& device) {
  constexpr std::string_view kOperation = "empty_quantized";
  quantize::check_quantized_shape(kOperation, shape, format);
  layout.check_shape(kOperation, shape);
  const quantize::PlaneLayouts layouts = quantize::plane_layouts(kOperation, shape, layout, format);
  std::vector planes = {device.empty(quantize::codes_shape(shape, format), format.code_dtype(),
                                     layouts.codes, streams),
                        device.empty(quantize::scales_shape(shape, format), format.scale_dtype,
                                     layouts.scales, streams)};
  if (format.has_global_scale()) {
    planes.push_back(device.empty(quantize::global_scale_shape(shape), DType::kFloat32,
                                  layouts.global_scale, streams));
  }
  return Quantized(std::make_shared<const Quantized::State>(
      Quantized::State{shape, layout, format, std::move(planes)}));
}

std::vector<PlainOrQuantized> relayout_as_stored(std::span<const View> sources,
                                                 std::span<const Layout> layouts,
                                                 const RelayoutOptions& options, Device& device) {
  const std::vector<Request> requests =
      requests_for_layouts("relayout", ends_of(sources), layouts, {});
  std::vector<PlainOrQuantized> results;
  std::vector<View> outs;
  for (std::size_t t = 0; t < sources.size(); ++t) {
    for_tensor(t, sources.size(), [&] {
      const Dims& shape = sources[t].shape();
      const Layout& layout = requests[t].layout;
      layout.check_shape("relayout", shape);
      if (const Quantized* source = sources[t].as_quantized()) {
        results.emplace_back(
            empty_quantized(shape, layout, source->format(), options.streams, device));
      } else {
        results.emplace_back(device.empty(shape, requests[t].dtype, layout, options.streams));
      }
    });
    std::visit([&](const auto& result) { outs.emplace_back(result); }, results.back());
  }
  device.relayout_into(sources, outs, options);
  return results;
}

}  // namespace shardmesh
