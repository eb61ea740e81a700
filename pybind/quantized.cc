// Quantized, and the function that allocates one.

#include "shardmesh/device/quantized.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/pybind/bindings.h"

namespace shardmesh::python {
namespace {

BlockShape to_block(py::handle value, std::string_view operation) {
  const std::string what = fmt::format("{}: block", operation);
  constexpr std::string_view kWanted = "(rows, columns), \"channel\" or \"tensor\"";
  if (py::isinstance<py::str>(value)) {
    const auto text = value.cast<std::string>();
    if (text != "channel" && text != "tensor") fail("{} is '{}'; give {}", what, text, kWanted);
    return text == "channel" ? kByChannel : kByTensor;
  }
  if (!py::isinstance<py::iterable>(value)) refuse_type(value, what, kWanted);
  const Dims sides = to_dims(value, what);
  if (sides.size() != 2) fail("{} is {}; give {}", what, to_string(sides), kWanted);
  return {sides[0], sides[1]};
}

FusedParts to_segments(py::handle value, std::string_view operation) {
  const std::string what = fmt::format("{}: segments", operation);
  const auto is_side = [](py::handle side) { return side.is_none() || is_list(side); };
  if (!is_list(value) || py::len(value) != 2 || !std::all_of(value.begin(), value.end(), is_side))
    fail("{} must be a pair of lists, for the rows and the columns, such as ([64, 8, 8], None)",
         what);
  return {to_optional_dims(value[py::int_(0)], what).value_or(Dims()),
          to_optional_dims(value[py::int_(1)], what).value_or(Dims())};
}

py::object from_block(const BlockShape& block) {
  if (block == kByChannel) return py::str("channel");
  if (block == kByTensor) return py::str("tensor");
  return to_tuple({block[0], block[1]});
}

Quantized wrap(const DTensor& codes, const DTensor& scales, const std::string& format,
               py::handle block, const std::optional<DTensor>& global_scale, bool power_of_two,
               const std::optional<std::string>& recipe, py::handle precision,
               py::handle segments) {
  return {codes, scales, format,
          to_quantized_options("Quantized", block, power_of_two, recipe, precision, segments),
          global_scale};
}

Quantized allocate(py::handle shape, const Layout& layout, const std::string& format,
                   py::handle block, py::handle scale_dtype, bool power_of_two,
                   const std::optional<std::string>& recipe, py::handle precision,
                   py::handle segments, py::handle stream) {
  QuantizedOptions options =
      to_quantized_options("empty_quantized", block, power_of_two, recipe, precision, segments);
  options.scale_dtype = to_optional_dtype(scale_dtype);
  const Dims dims = to_dims(shape, "empty_quantized: shape");
  const Streams streams = to_streams(stream);
  return without_gil([&] { return empty_quantized(dims, layout, format, options, streams); });
}

}  // namespace

QuantizedOptions to_quantized_options(std::string_view operation, py::handle block,
                                      bool power_of_two, const std::optional<std::string>& recipe,
                                      py::handle precision, py::handle segments) {
  QuantizedOptions options{.power_of_two = power_of_two, .precision = to_dtype(precision)};
  if (!block.is_none()) options.block = to_block(block, operation);
  if (recipe) options.recipe = parse_scale_recipe(*recipe);
  if (!segments.is_none()) options.segments = to_segments(segments, operation);
  return options;
}

void bind_quantized(py::module_& module) {
  py::class_<Quantized>(module, "Quantized",
                        R"doc(
Narrow codes, and a scale for each block of them. A value is its code times its block's scale.

The constructor shares the memory of two DTensors, and has the options of `empty_quantized`.
Packed codes and E8M0 scales may be uint8, and scales may lack their dimensions of size 1. It
reads 16-bit scales, but will not quantise into them. FP4 codes are packed two to a byte, the
first in the low bits, so `codes` has half as many columns as the values.
)doc")
      .def(py::init(&wrap), "codes"_a, "scales"_a, "format"_a, py::kw_only(),
           "block"_a = py::none(), "global_scale"_a = py::none(), "power_of_two"_a = false,
           "recipe"_a = py::none(), "precision"_a = "float32", "segments"_a = py::none())
      .def_property_readonly(
          "shape", [](const Quantized& q) { return to_tuple(q.shape()); }, "That of the values.")
      .def_property_readonly(
          "layout", [](const Quantized& q) { return q.layout(); }, "That of the values.")
      .def_property_readonly(
          "format", [](const Quantized& q) { return name(q.format().kind); },
          "'fp8', 'mxfp8', 'mxfp4' or 'nvfp4'.")
      .def_property_readonly(
          "block", [](const Quantized& q) { return from_block(q.format().block); },
          "The rows and columns that share a scale, or 'channel' or 'tensor'.")
      .def_property_readonly(
          "recipe", [](const Quantized& q) { return name(q.format().recipe); },
          "Whose arithmetic quantising into it follows.")
      .def_property_readonly(
          "segments",
          [](const Quantized& q) {
            return py::make_tuple(to_tuple(q.format().segments[0]),
                                  to_tuple(q.format().segments[1]));
          },
          "The fused parts of the rows and of the columns, at which blocks start afresh.")
      .def_property_readonly(
          "codes", [](const Quantized& q) { return q.codes(); }, "A DTensor.")
      .def_property_readonly(
          "scales", [](const Quantized& q) { return q.scales(); },
          "A DTensor, with an element for each block.")
      .def_property_readonly("global_scale", &Quantized::global_scale,
                             "For nvfp4, a DTensor with an element for each matrix; else None.")
      .def("__repr__", &Quantized::to_string);
  module.def("empty_quantized", &allocate, "shape"_a, "layout"_a, "format"_a, py::kw_only(),
             "block"_a = py::none(), "scale_dtype"_a = py::none(), "power_of_two"_a = false,
             "recipe"_a = py::none(), "precision"_a = "float32", "segments"_a = py::none(),
             "stream"_a = py::none(), R"doc(
Allocates a quantised tensor, without setting it.

Args:
    format: "fp8", "mxfp8", "mxfp4" or "nvfp4".
    block: For fp8: (rows, columns), by default (128, 128); "channel" for each row; or "tensor"
        for each matrix. A side of -1 is a whole dimension.
    scale_dtype: For fp8: float32, or float8_e8m0fnu.
    power_of_two: Rounds float32 scales up to powers of two.
    recipe: Whose arithmetic to match.
    precision: "bfloat16" rounds the source first, which gives the codes of a server that was
        sent bfloat16. By default, float32 is quantised as it is and float64 is rounded to it.
    segments: The fused parts of the rows and of the columns, where the layout does not have
        them. By tensor, each part has its own scale. In nvfp4 they share the global scale.
)doc");
}

}  // namespace shardmesh::python
