// Layout and its Splits.

#include "shardmesh/core/hash.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/picture/picture.h"
#include "shardmesh/pybind/values.h"

namespace shardmesh::python {
namespace {

Dims to_lengths(py::handle parts, std::string_view what) {
  if (parts.is_none()) return {};
  Dims dims = to_dims(parts, what);
  if (dims.empty()) fail("{} is empty; give at least one, or None", what);
  return dims;
}

py::object from_parts(const Dims& parts) {
  return parts.empty() ? py::object(py::none()) : to_tuple(parts);
}

std::vector<std::vector<Range>> to_ranges(py::handle pieces) {
  constexpr std::string_view kWhat = "Split: ranges";
  constexpr std::string_view kWanted = "a list of (start, stop) pairs for each piece";
  std::vector<std::vector<Range>> ranges;
  if (pieces.is_none()) return ranges;
  if (!py::isinstance<py::sequence>(pieces)) refuse_type(pieces, kWhat, kWanted);
  for (const py::handle own : pieces) {
    if (!py::isinstance<py::sequence>(own)) refuse_type(own, kWhat, kWanted);
    ranges.emplace_back();
    for (const py::handle pair : own) {
      if (!py::isinstance<py::sequence>(pair)) refuse_type(pair, kWhat, kWanted);
      const Dims ends = to_dims(pair, kWhat);
      if (ends.size() != 2) fail("{} holds {}; give a start and a stop", kWhat, to_string(ends));
      ranges.back().push_back({ends[0], ends[1]});
    }
  }
  if (ranges.empty()) fail("{} is empty; give a list for each piece, or None", kWhat);
  return ranges;
}

py::object block_of(const Split& split) {
  return split.blocks.empty() ? py::object(py::int_(split.block)) : to_tuple(split.blocks);
}

py::object ranges_of(const Split& split) {
  return split.ranges.empty() ? py::object(py::none()) : to_list(split.ranges);
}

Split make_split(py::handle axes, const std::string& rule, py::handle sizes, py::handle block,
                 py::handle segments, bool repeat, py::handle ranges) {
  Split split{.axes = to_names(axes, "Split: axes"),
              .rule = parse_split_rule(rule),
              .sizes = to_lengths(sizes, "Split: sizes"),
              .segments = to_lengths(segments, "Split: segments"),
              .repeat = repeat,
              .ranges = to_ranges(ranges)};
  if (py::isinstance<py::iterable>(block) && !py::isinstance<py::str>(block)) {
    split.blocks = to_lengths(block, "Split: block");
  } else {
    split.block = to_integer(block, "Split: block");
  }
  split.check();
  return split;
}

void bind_split(py::module_& module) {
  py::class_<Split>(module, "Split", R"doc(
How one tensor dimension is cut over mesh axes. Immutable.

Args:
    axes: One axis, or several from major to minor.
    rule: "nested", "flat", "balanced", "cyclic" or "zigzag". The last two cannot `repeat`.
    sizes: Each piece's size, in place of the other options.
    block: The rule counts whole blocks of this size. Only the last may be short. A list gives
        one size for each segment.
    segments: The sizes of fused parts. Each is cut on its own, and a shard holds its pieces in
        order.
    repeat: A segment with fewer blocks than pieces gives each block to neighbouring pieces.
    ranges: Each piece's ascending (start, stop) ranges, in place of the other options. Together
        they hold every index once.
)doc")
      .def(py::init(&make_split), "axes"_a, py::kw_only(), "rule"_a = "nested",
           "sizes"_a = py::none(), "block"_a = 1, "segments"_a = py::none(), "repeat"_a = false,
           "ranges"_a = py::none())
      .def_property_readonly(
          "axes", [](const Split& s) { return py::tuple(py::cast(s.axes)); },
          "The mesh axes, major to minor.")
      .def_property_readonly(
          "rule", [](const Split& s) { return name(s.rule); },
          "How blocks are dealt: 'nested', 'flat', 'balanced', 'cyclic' or 'zigzag'.")
      .def_property_readonly(
          "sizes", [](const Split& s) { return from_parts(s.sizes); },
          "The explicit size of each piece, or None.")
      .def_property_readonly(
          "block", &block_of,
          "The rule counts whole blocks of this size, or of one for each segment.")
      .def_property_readonly("ranges", &ranges_of, "Each piece's explicit ranges, or None.")
      .def_property_readonly(
          "segments", [](const Split& s) { return from_parts(s.segments); },
          "The sizes of fused parts, each cut on its own, or None.")
      .def_readonly("repeat", &Split::repeat,
                    "Whether a segment with fewer blocks than pieces repeats them on neighbours.")
      .def(
          "__eq__", [](const Split& a, const Split& b) { return a == b; }, py::is_operator())
      .def("__hash__",
           [](const Split& s) {
             return static_cast<py::ssize_t>(Hasher().add_text(s.to_string()).value());
           })
      .def("__repr__", [](const Split& s) { return fmt::format("<Split {}>", s.to_string()); })
      .def("__reduce__", &reduce)
      .def(py::pickle(
          [](const Split& s) {
            // A reader that lacks `ranges` refuses this rule.
            if (!s.ranges.empty()) return py::tuple(py::make_tuple(s.axes, "ranges", ranges_of(s)));
            return py::tuple(py::make_tuple(s.axes, name(s.rule), from_parts(s.sizes), block_of(s),
                                            from_parts(s.segments), s.repeat));
          },
          [](const py::tuple& t) {
            const auto rule = t[1].cast<std::string>();
            if (rule != "ranges") {
              return make_split(t[0], rule, t[2], t[3], t[4], t[5].cast<bool>(), py::none());
            }
            return make_split(t[0], "nested", py::none(), py::int_(1), py::none(), false, t[2]);
          }));
}

Partial to_partial(py::handle pending) {
  Partial partial;
  if (pending.is_none()) return partial;
  if (!py::isinstance<py::dict>(pending))
    refuse_type(pending, "Layout: partial", "a dict such as {'x': 'sum'}");
  partial.axes = to_names(pending, "Layout: partial");
  const std::vector<std::string> kinds = to_names(pending.attr("values")(), "Layout: partial");
  for (const std::string& kind : kinds) {
    partial.reduction = parse_reduction(kind);
    if (kind != kinds[0]) {
      fail("Layout: partial mixes {} and {}, whose order would matter; use one kind",
           quote(kinds[0]), quote(kind));
    }
  }
  return partial;
}

Layout layout_from_splits(const py::sequence& entries, const Mesh& mesh, py::handle partial) {
  if (py::isinstance<py::str>(entries))
    refuse_type(entries, "Layout: splits", "a list with an entry for each dimension");
  std::vector<Split> splits;
  for (const py::object entry : entries) {
    if (std::ssize(splits) == limits::kTensorRank) {
      fail("Layout: rank {} is above the limit of {}; merge some dimensions", entries.size(),
           limits::kTensorRank);
    }
    if (py::isinstance<Split>(entry)) {
      splits.push_back(entry.cast<Split>());
    } else if (py::isinstance<py::str>(entry)) {
      splits.push_back(split_from_spec(entry.cast<std::string>()));
    } else {
      splits.push_back(entry.is_none() ? Split{} : Split{to_names(entry, "Layout: an entry")});
    }
  }
  return {std::move(splits), mesh, to_partial(partial)};
}

py::list splits_of(const Layout& layout) {
  py::list entries;
  for (const Split& split : layout.splits()) {
    if (split.wildcard != Wildcard::kNone) {
      entries.append(split.to_string());
    } else {
      entries.append(split.axes.empty() ? py::none()
                                        : py::cast(split, py::return_value_policy::copy));
    }
  }
  return entries;
}

py::dict partial_of(const Layout& layout) {
  py::dict pending;
  for (const std::string& axis : layout.partial().axes)
    pending[py::str(axis)] = name(layout.partial().reduction);
  return pending;
}

py::list shard_ranges(const Layout& layout, py::handle shape, py::handle position) {
  return to_list(layout.shard_ranges(to_dims(shape, "shard_ranges: shape"),
                                     to_integer(position, "shard_ranges: position")));
}

}  // namespace

void bind_layout(py::module_& module) {
  bind_split(module);
  py::enum_<LayoutType>(module, "LayoutType", "TensorFlow's kinds of layout.")
      .value("STATIC", LayoutType::kStatic)
      .value("SINGLE_DEVICE", LayoutType::kSingleDevice)
      .value("PARTED", LayoutType::kParted);

  py::class_<Layout> layout(module, "Layout", "How a tensor lies on a mesh. Immutable.");
  layout.def(py::init(&layout_from_splits), "splits"_a, "mesh"_a, "partial"_a = py::none())
      .def(py::init<const Layout&>(), "layout"_a)
      .def(py::init(&parse_text<Layout>), "layout_str"_a)
      .def(py::init(&Layout::on_single_device), "mesh"_a)
      .def(py::init([](const py::object& proto) {
             return layout_from_proto(std::string_view(proto_bytes(proto, "Layout")));
           }),
           "layout_proto"_a)
      .def(py::init([](LayoutType type, const std::vector<std::string>& specs, const Mesh& mesh) {
             return Layout::from_specs(specs, mesh, type);
           }),
           "type"_a, "sharding_specs"_a, "mesh"_a)
      .def(py::init([](const std::vector<std::string>& specs, const Mesh& mesh) {
             return Layout::from_specs(specs, mesh);
           }),
           py::kw_only(), "sharding_specs"_a, "mesh"_a)
      .def(py::init(&Layout::replicated), "mesh"_a, "rank"_a)
      .def(py::init([](const Mesh& mesh, std::int64_t rank, const std::string& batch_dim,
                       std::int64_t axis) {
             return Layout::batch_sharded(mesh, batch_dim, rank, axis);
           }),
           "mesh"_a, "rank"_a, "batch_dim"_a, "axis"_a)
      .def_static("replicated", &Layout::replicated, "mesh"_a, "rank"_a,
                  "A whole copy on every device.")
      .def_static("batch_sharded", &Layout::batch_sharded, "mesh"_a, "batch_dim"_a, "rank"_a,
                  "axis"_a = 0,
                  "Dimension axis is split over the mesh axis batch_dim; the others are whole.")
      .def_static("inner_sharded", &Layout::inner_sharded, "mesh"_a, "inner_dim"_a, "rank"_a,
                  "The last dimension is split over the mesh axis inner_dim; the others are whole.")
      .def_property_readonly(
          "mesh", [](const Layout& self) { return self.mesh(); }, "The mesh that it is on.")
      .def_property_readonly("rank", &Layout::rank,
                             "The number of tensor dimensions; 0 for a single-device layout.")
      .def_property_readonly("type", &Layout::type, "TensorFlow's kind of layout.")
      .def_property_readonly("splits", &splits_of, "For each dimension, a Split or None.")
      .def_property_readonly("partial", &partial_of, "The pending reduction, by mesh axis.")
      .def_property_readonly("sharding_specs", &Layout::sharding_specs,
                             "TensorFlow's specs; raises if they cannot express the layout.")
      .def(
          "as_proto", [](const Layout& self) { return as_proto(self, "LayoutProto"); },
          "A LayoutProto: TensorFlow's bytes, where it can express the layout.")
      .def("num_shards", &Layout::num_shards, "idx"_a,
           "The number of pieces that a dimension is cut into.")
      .def("is_batch_parallel", &Layout::is_batch_parallel,
           "Whether only the first dimension is split, and no reduction is pending.")
      .def("is_fully_replicated", &Layout::is_fully_replicated,
           "Whether no dimension is split and no reduction is pending; False for a single device.")
      .def("is_single_device", &Layout::is_single_device,
           "Whether it is on a single-device mesh, and so fits every rank.")
      .def("to_parted", &Layout::to_parted, "The same placement, with the type PARTED.")
      .def(
          "shard_shape",
          [](const Layout& self, py::handle shape, py::handle position) {
            return to_tuple(self.shard_shape(to_dims(shape, "shard_shape: shape"),
                                             to_integer(position, "shard_shape: position")));
          },
          "shape"_a, "position"_a, "The shape of what a position holds of a tensor of this shape.")
      .def("shard_ranges", &shard_ranges, "shape"_a, "position"_a,
           "For each dimension, the (start, stop) ranges that a position holds, in local order.")
      .def(
          "local_shape_from_global_shape",
          [](const Layout& self, py::handle shape) {
            return to_tuple(self.local_shape_from_global_shape(to_dims(shape, "global_shape")));
          },
          "global_shape"_a, "The shape that all shards have; raises if they differ.")
      .def(
          "global_shape_from_local_shape",
          [](const Layout& self, py::handle shape) {
            return to_tuple(self.global_shape_from_local_shape(to_dims(shape, "local_shape")));
          },
          "local_shape"_a, "The shape of the tensor all of whose shards have this one.")
      .def(
          "to_svg",
          [](const Layout& self, py::handle shape) {
            return to_svg(self, to_optional_dims(shape, "shape"));
          },
          "shape"_a = py::none(), "A picture of a tensor, tiled by the devices that hold it.")
      .def("_repr_svg_", [](const Layout& self) { return to_svg(self); });
  bind_value(layout, "Layout");
}

}  // namespace shardmesh::python
