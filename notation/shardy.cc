#include "shardmesh/notation/shardy.h"

#include <algorithm>
#include <map>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/mesh/mesh_text.h"
#include "shardmesh/notation/foreign.h"
#include "shardmesh/notation/literal.h"

namespace shardmesh {
namespace {

constexpr std::string_view kShardy = "Shardy";
constexpr std::int64_t kMostMeshes = 16384;

/// MLIR writes a quote, and every byte outside ASCII, as a backslash and two hex digits.
std::string spell(std::string_view name) {
  std::string out = "\"";
  for (const char c : name) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '"' || byte > '~') {
      out += fmt::format("\\{:02X}", byte);
    } else {
      out.append(c == '\\' ? 2 : 1, c);
    }
  }
  return out + '"';
}

std::string read_name(Scanner& in) {
  if (!in.rest().starts_with('"')) in.fail_expecting("an axis name in double quotes");
  literal::check_string(in);
  in.expect("\"");
  std::string name(in.until("\"\\"));
  while (in.accept("\\")) {
    const std::string digits(in.rest().substr(0, 2));
    if (in.accept("\\") || in.accept("\"")) {
      name += digits[0];
    } else if (digits.size() == 2 && digits.find_first_not_of("0123456789ABCDEFabcdef") > 1) {
      name += static_cast<char>(std::stoi(digits, nullptr, 16));
      in.accept(digits);
    } else {
      in.fail_expecting("two hex digits");
    }
    name += in.until("\"\\");
  }
  in.expect("\"");
  return name;
}

std::string spell_axis_refs(const std::vector<std::string>& axes) {
  std::string out;
  for (const std::string& axis : axes) out += (out.empty() ? "" : ", ") + spell(axis);
  return '{' + out + '}';
}

std::string spell_mesh(const Mesh& mesh, Numbering numbering) {
  std::vector<std::string> axes;
  for (const MeshAxis& axis : mesh.axes()) {
    axes.push_back(fmt::format("{}={}", spell(axis.name), axis.size));
  }
  const Dims numbers = device_numbers(mesh);
  const bool in_order =
      std::is_sorted(numbers.begin(), numbers.end()) && numbers.back() == mesh.size() - 1;
  std::string ids;
  if (mesh.is_single_device() || (numbering == Numbering::kDevices && !in_order)) {
    ids = fmt::format(", device_ids=[{}]", fmt::join(numbers, ", "));
  }
  return fmt::format("sdy.mesh @mesh = <[{}]{}>", fmt::join(axes, ", "), ids);
}

/// `<["x"=2], device_ids=[1, 0]>`. `earlier` counts the devices of the meshes before it.
Mesh read_mesh_body(Scanner& in, std::int64_t earlier = 0) {
  const std::size_t start = in.offset();
  literal::expect(in, "<");
  literal::expect(in, "[");
  std::vector<MeshAxis> axes;
  literal::read_items(in, "]", [&] {
    MeshAxis axis{read_name(in)};
    literal::expect(in, "=");
    axis.size = in.count("an axis size");
    axes.push_back(std::move(axis));
  });
  Dims ids;
  if (in.accept_spaced(",")) {
    literal::expect(in, "device_ids");
    literal::expect(in, "=");
    ids = literal::read_counts(in, "a device id");
  }
  literal::expect(in, ">");
  if (axes.empty() && ids.size() != 1)
    in.fail_at(start, "this mesh is a placeholder, with no axes");
  return in.validate(start, [&] {
    if (Mesh::checked_size(axes) > limits::kDevices - earlier) {
      fail("the meshes have more than {} devices in all; declare fewer", limits::kDevices);
    }
    if (ids.empty()) return Mesh::local(axes);
    if (!axes.empty()) return foreign::numbered_mesh(axes, ids);
    return Mesh::on_single_device(foreign::numbered_mesh({{"a", 1}}, ids).local_devices()[0]);
  });
}

std::map<std::string, Mesh> read_declarations(Scanner& in) {
  std::map<std::string, Mesh> meshes;
  std::int64_t devices = 0;
  while (in.accept_spaced("sdy.mesh")) {
    if (std::ssize(meshes) == kMostMeshes) in.fail("too many meshes are declared");
    in.expect("@");
    const std::size_t offset = in.offset();
    const std::string symbol = in.name("the mesh's name");
    literal::expect(in, "=");
    const Mesh mesh = read_mesh_body(in, devices);
    devices += mesh.num_positions();
    if (!meshes.emplace(symbol, mesh).second) in.fail_at(offset, "this mesh is declared twice");
    if (in.accept_spaced("{")) literal::read_items(in, "}", [&] { literal::skip_value(in); });
  }
  return meshes;
}

Mesh read_mesh_reference(Scanner& in, const std::map<std::string, Mesh>& declared,
                         const NotationContext& context) {
  if (in.accept_spaced("mesh")) return read_mesh_body(in);
  in.expect("@");
  const std::size_t offset = in.offset();
  const std::string symbol = in.name("the mesh's name");
  if (declared.empty()) return foreign::need_mesh(kShardy, context);
  if (!declared.contains(symbol)) in.fail_at(offset, "no mesh of this name is declared");
  return declared.at(symbol);
}

/// `{"x", "y"}` or `{?}`
Split read_axis_refs(Scanner& in, const Mesh& mesh) {
  Split split;
  literal::expect(in, "{");
  literal::read_items(in, "}", [&] {
    const std::size_t offset = in.offset();
    if (in.accept("?")) {
      split.wildcard = Wildcard::kAny;
    } else {
      split.axes.push_back(read_name(in));
      if (!mesh.contains_dim(split.axes.back())) {
        in.fail_at(offset + 1, unknown_axis_message(mesh, split.axes.back()));
      }
    }
    if (split.wildcard != Wildcard::kNone && !split.axes.empty()) {
      in.fail_at(offset, "the compiler may split an open dimension further; drop the '?'");
    }
    if (in.rest().starts_with(':')) {
      in.fail("a layout has no sub-axes; split this axis into several in the mesh");
    }
  });
  return split;
}

}  // namespace

std::string to_shardy(const Layout& layout, const NotationContext& context) {
  if (!layout.is_single_device()) foreign::check_xla(kShardy, layout, context);
  std::vector<std::string> dims;
  for (const Split& split : layout.splits()) {
    dims.push_back(split.wildcard == Wildcard::kAny ? "{?}" : spell_axis_refs(split.axes));
  }
  const std::vector<std::string>& unreduced = layout.partial().axes;
  return fmt::format("{}\n#sdy.sharding<@mesh, [{}]{}>",
                     spell_mesh(layout.mesh(), context.numbering), fmt::join(dims, ", "),
                     unreduced.empty() ? "" : ", unreduced=" + spell_axis_refs(unreduced));
}

Layout parse_shardy(std::string_view text, const NotationContext& context) {
  Scanner in(kShardy, text);
  const std::map<std::string, Mesh> declared = read_declarations(in);
  if (in.accept_spaced("sdy.sharding")) in.accept_spaced("=");
  const bool is_listed = in.accept_spaced("#sdy.sharding_per_value");
  if (is_listed) {
    literal::expect(in, "<");
    literal::expect(in, "[");
  }
  in.accept_spaced("#sdy.sharding");
  literal::expect(in, "<");
  const Mesh mesh = read_mesh_reference(in, declared, context);
  literal::expect(in, ",");
  literal::expect(in, "[");
  std::vector<Split> splits;
  literal::read_items(in, "]", [&] {
    splits.push_back(read_axis_refs(in, mesh));
    if (in.accept("p")) in.count("a priority");  // It only steers propagation.
  });
  Partial partial;
  while (in.accept_spaced(",")) {
    const std::size_t offset = in.offset();
    const std::string_view key = literal::read_keyword(in);
    if (key != "replicated" && key != "unreduced") {
      in.fail_at(offset, "expected 'replicated=' or 'unreduced='");
    }
    Split listed = read_axis_refs(in, mesh);
    if (key == "unreduced") partial.axes = std::move(listed.axes);
  }
  literal::expect(in, ">");
  if (is_listed) {
    if (in.accept_spaced(","))
      in.fail("these are the shardings of several values; give one of them");
    literal::expect(in, "]");
    literal::expect(in, ">");
  }
  in.expect_end();
  if (mesh.is_single_device()) return Layout::on_single_device(mesh);
  return foreign::xla_layout(kShardy, std::move(splits), mesh, std::move(partial), context);
}

Mesh parse_shardy_mesh(std::string_view text) {
  Scanner in(kShardy, text);
  const std::map<std::string, Mesh> declared = read_declarations(in);
  in.expect_end();
  if (declared.size() != 1) in.fail_at(0, "expected one 'sdy.mesh' declaration");
  return declared.begin()->second;
}

}  // namespace shardmesh
