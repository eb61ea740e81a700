#include "shardmesh/proto/convert.h"

#include <google/protobuf/stubs/logging.h>

#include "shardmesh/core/fail.h"
#include "shardmesh/proto/field_limits.h"
#include "shardmesh/proto/layout.pb.h"

namespace shardmesh {
namespace {

using proto::LayoutProto;

template <class Repeated>
auto to_vector(const Repeated& field) {
  return std::vector<typename Repeated::value_type>(field.begin(), field.end());
}

std::vector<std::string> take(google::protobuf::RepeatedPtrField<std::string>* field) {
  return {std::make_move_iterator(field->begin()), std::make_move_iterator(field->end())};
}

template <class Repeated, class Values>
void assign(Repeated* field, const Values& values) {
  field->Add(values.begin(), values.end());
}

template <class Message>
Message parse(std::string_view what, std::string_view bytes) {
  // Protobuf would print its own complaint about invalid UTF-8, beside the exception.
  const google::protobuf::LogSilencer silencer;
  Message message;
  if (!message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    fail(
        "{0}: these {1} bytes are not a serialized {0}Proto; pass what as_proto() gave, or text "
        "as a string",
        what, bytes.size());
  }
  return message;
}

void write(const Mesh& mesh, proto::MeshProto& out) {
  for (const MeshAxis& axis : mesh.axes()) {
    proto::MeshDimensionProto* dimension = out.add_mesh_dimensions();
    dimension->set_name(axis.name);
    dimension->set_size(axis.size);
  }
  assign(out.mutable_global_device_ids(), mesh.global_device_ids());
  assign(out.mutable_local_device_ids(), mesh.local_device_ids());
  assign(out.mutable_local_devices(), mesh.local_devices());
  assign(out.mutable_global_devices(), mesh.global_devices());
  out.set_name(mesh.name());
  out.set_use_xla_spmd(mesh.use_xla_spmd());
  out.set_single_device(mesh.single_device());
}

/// Empties the lists of devices.
Mesh read(proto::MeshProto& in) {
  MeshFields fields{.name = in.name(),
                    .global_device_ids = to_vector(in.global_device_ids()),
                    .global_devices = take(in.mutable_global_devices()),
                    .local_device_ids = to_vector(in.local_device_ids()),
                    .local_devices = take(in.mutable_local_devices()),
                    .use_xla_spmd = in.use_xla_spmd(),
                    .single_device = in.single_device()};
  for (const auto& axis : in.mesh_dimensions()) fields.axes.push_back({axis.name(), axis.size()});
  return Mesh(std::move(fields));
}

constexpr std::string_view kRangesRule = "ranges";
constexpr std::string_view kBlocksSuffix = "+blocks";

void write(const Split& split, proto::SplitProto& out) {
  assign(out.mutable_axes(), split.axes);
  if (split.wildcard != Wildcard::kNone) out.add_axes(split.to_string());
  if (split.rule != SplitRule::kNested) out.set_rule(std::string(name(split.rule)));
  if (split.block != 1) out.set_block(split.block);
  assign(out.mutable_sizes(), split.sizes);
  assign(out.mutable_segments(), split.segments);
  out.set_repeat(split.repeat);
  assign(out.mutable_blocks(), split.blocks);
  if (!split.blocks.empty()) out.set_rule(fmt::format("{}{}", name(split.rule), kBlocksSuffix));
  if (!split.ranges.empty()) out.set_rule(std::string(kRangesRule));
  for (const std::vector<Range>& own : split.ranges) {
    out.add_ranges(std::ssize(own));
    for (const Range range : own) {
      out.add_ranges(range.start);
      out.add_ranges(range.stop);
    }
  }
}

std::vector<std::vector<Range>> read_ranges(const proto::SplitProto& in) {
  std::vector<std::vector<Range>> pieces;
  for (int at = 0; at < in.ranges_size();) {
    std::int64_t count = in.ranges(at++);
    if (count < 0 || count > (in.ranges_size() - at) / 2) {
      fail("Layout: the proto gives piece {} {} ranges, which it does not list", pieces.size(),
           count);
    }
    for (pieces.emplace_back(); count > 0; --count, at += 2) {
      pieces.back().push_back({in.ranges(at), in.ranges(at + 1)});
    }
  }
  return pieces;
}

Split read(const proto::SplitProto& in) {
  Split split = in.axes_size() == 1 ? split_from_spec(in.axes(0)) : Split{to_vector(in.axes())};
  split.blocks = to_vector(in.blocks());
  split.ranges = read_ranges(in);
  std::string_view rule = in.rule();
  if (!split.blocks.empty() && rule.ends_with(kBlocksSuffix))
    rule.remove_suffix(kBlocksSuffix.size());
  if (!split.ranges.empty() && rule == kRangesRule) rule = {};
  if (!rule.empty()) split.rule = parse_split_rule(rule);
  if (in.block() != 0) split.block = in.block();
  split.sizes = to_vector(in.sizes());
  split.segments = to_vector(in.segments());
  split.repeat = in.repeat();
  return split;
}

Layout read_extended(LayoutProto& in, LayoutType type) {
  if (in.sharding_specs_size() > 0) {
    fail("Layout: the proto has an extended type and sharding_specs; put them in splits");
  }
  std::vector<Split> splits;
  for (const proto::SplitProto& split : in.splits()) splits.push_back(read(split));
  Partial partial{to_vector(in.partial_axes())};
  if (!partial.axes.empty()) partial.reduction = parse_reduction(in.reduction());
  return {std::move(splits), read(*in.mutable_mesh_config()), std::move(partial), type};
}

Layout read_plain(LayoutProto& in, LayoutType type) {
  if (in.splits_size() > 0 || in.partial_axes_size() > 0) {
    fail("Layout: the proto has splits or a pending reduction; set its type to EXTENDED");
  }
  std::vector<std::string> specs;
  for (const auto& spec : in.sharding_specs()) specs.push_back(spec.sharding_spec());
  return Layout::from_specs(specs, read(*in.mutable_mesh_config()), type);
}

}  // namespace

std::string to_proto(const Mesh& mesh) {
  proto::MeshProto out;
  write(mesh, out);
  return out.SerializeAsString();
}

std::string to_proto(const Layout& layout) {
  LayoutProto out;
  write(layout.mesh(), *out.mutable_mesh_config());
  const bool parted = layout.type() == LayoutType::kParted;
  if (layout.is_single_device()) {
    out.set_type(LayoutProto::SINGLE_DEVICE);
  } else if (!layout.is_tensorflow_compatible()) {
    out.set_type(parted ? LayoutProto::EXTENDED_PARTED : LayoutProto::EXTENDED);
    for (const Split& split : layout.splits()) write(split, *out.add_splits());
    const Partial& partial = layout.partial();
    assign(out.mutable_partial_axes(), partial.axes);
    if (!partial.axes.empty()) out.set_reduction(std::string(name(partial.reduction)));
  } else if (layout.type() != LayoutType::kEmpty) {
    out.set_type(parted ? LayoutProto::PARTED : LayoutProto::STATIC);
    for (const auto& spec : layout.sharding_specs()) {
      out.add_sharding_specs()->set_sharding_spec(spec);
    }
  }
  return out.SerializeAsString();
}

Mesh mesh_from_proto(std::string_view bytes) {
  check_mesh_proto_limits(bytes);
  auto in = parse<proto::MeshProto>("Mesh", bytes);
  return read(in);
}

Layout layout_from_proto(std::string_view bytes) {
  check_layout_proto_limits(bytes);
  auto in = parse<LayoutProto>("Layout", bytes);
  switch (in.type()) {
    case LayoutProto::UNKNOWN:
      return read_plain(in, LayoutType::kEmpty);
    case LayoutProto::STATIC:
      return read_plain(in, LayoutType::kStatic);
    case LayoutProto::PARTED:
      return read_plain(in, LayoutType::kParted);
    case LayoutProto::SINGLE_DEVICE:
      return read_plain(in, LayoutType::kSingleDevice);
    case LayoutProto::EXTENDED:
      return read_extended(in, LayoutType::kStatic);
    case LayoutProto::EXTENDED_PARTED:
      return read_extended(in, LayoutType::kParted);
    default:
      fail("Layout: the proto has the unknown type {}; a newer release may have written it",
           static_cast<int>(in.type()));
  }
}

}  // namespace shardmesh
