#include "shardmesh/notation/jax.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/mesh/mesh_text.h"
#include "shardmesh/notation/foreign.h"
#include "shardmesh/notation/literal.h"

namespace shardmesh {
namespace {

constexpr std::string_view kJax = "JAX";

void check_even(const Layout& layout, const NotationContext& context) {
  for (std::int64_t d = 0; d < layout.rank(); ++d) {
    const auto size = foreign::known_size(layout.split(d), d, context);
    if (!size || *size % layout.num_shards(d) == 0) continue;
    foreign::refuse(kJax, layout,
                    fmt::format("its shards are all equal, but {} does not divide dimension {} of "
                                "size {}; pad the dimension or leave it unsharded",
                                layout.num_shards(d), d, *size));
  }
}

std::vector<std::string> spell_axes(const std::vector<std::string>& axes) {
  std::vector<std::string> spelt;
  spelt.reserve(axes.size());
  for (const std::string& axis : axes) spelt.push_back(literal::spell_string(axis, '\''));
  return spelt;
}

std::string read_axis(Scanner& in, const Mesh& mesh) {
  const std::size_t offset = in.offset();
  std::string axis = literal::read_string(in, "an axis name");
  if (!mesh.contains_dim(axis)) in.fail_at(offset + 1, unknown_axis_message(mesh, axis));
  return axis;
}

/// One axis, or several in brackets.
std::vector<std::string> read_axes(Scanner& in, const Mesh& mesh) {
  const bool wrapped = in.accept("frozenset(") || in.accept("set(");
  if (wrapped && in.accept_spaced(")")) return {};
  const std::string_view close = literal::accept_bracket(in);
  if (close.empty()) return {read_axis(in, mesh)};
  std::vector<std::string> axes;
  literal::read_items(in, close, [&] { axes.push_back(read_axis(in, mesh)); });
  if (wrapped) literal::expect(in, ")");
  return axes;
}

Split read_dim(Scanner& in, const Mesh& mesh) {
  const std::size_t offset = in.offset();
  const std::string_view word = literal::read_dotted(in);
  if (word.empty()) return {.axes = read_axes(in, mesh)};
  if (word == "UNCONSTRAINED") return {.wildcard = Wildcard::kAny};
  if (word != "None") in.fail_at(offset, "expected None, or axis names in quotes");
  return {};
}

PartitionSpec read_spec(Scanner& in, const Mesh& mesh) {
  const std::size_t start = in.offset();
  const std::string_view word = literal::read_dotted(in);
  if (word != "P" && word != "PartitionSpec") in.fail_at(start, "expected 'PartitionSpec' or 'P'");
  literal::expect(in, "(");
  PartitionSpec spec;
  literal::read_items(in, ")", [&] {
    const std::size_t offset = in.offset();
    const std::string_view key = literal::read_keyword(in);
    if (key.empty()) {
      if (std::ssize(spec.dims) == limits::kTensorRank) in.fail("there are too many dimensions");
      spec.dims.push_back(read_dim(in, mesh));
    } else if (key == "unreduced") {
      spec.unreduced = read_axes(in, mesh);
    } else if (key == "reduced") {
      read_axes(in, mesh);  // These axes replicate; the mark only steers gradients.
    } else {
      in.fail_at(offset, "expected 'unreduced=' or 'reduced='");
    }
  });
  return spec;
}

Mesh read_jax_mesh(Scanner& in) {
  const std::size_t start = in.offset();
  const bool wrapped = literal::read_dotted(in) == "OrderedDict" && in.accept("(");
  const std::string_view close = literal::accept_bracket(in);
  if (close.empty()) in.fail_expecting("a mesh such as Mesh('x': 2, 'y': 4)");
  std::vector<std::string> names;
  Dims sizes;
  literal::read_items(in, close, [&] {
    const std::string_view key = literal::read_keyword(in);
    if (key.empty()) {
      names.push_back(literal::read_string(in, "an axis name"));
      literal::expect(in, ":");
      sizes.push_back(in.count("an axis size"));
    } else if (key == "axis_sizes") {
      sizes = literal::read_counts(in, "an axis size");
    } else if (key == "axis_names") {
      names = literal::read_strings(in, "an axis name");
    } else {
      literal::skip_value(in);
    }
  });
  if (wrapped) literal::expect(in, ")");
  if (names.empty() || names.size() != sizes.size()) {
    in.fail_at(start, "expected a name and a size for each axis, as in Mesh('x': 2, 'y': 4)");
  }
  std::vector<MeshAxis> axes;
  for (std::size_t a = 0; a < names.size(); ++a) axes.push_back({names[a], sizes[a]});
  return in.validate(start, [&] { return Mesh::local(axes); });
}

}  // namespace

PartitionSpec to_jax(const Layout& layout, const NotationContext& context) {
  // The rules agree on every size that JAX accepts, so there is nothing to note.
  foreign::check_xla(kJax, layout, {.shape = context.shape});
  check_even(layout, context);
  PartitionSpec spec{.unreduced = layout.partial().axes};
  for (const Split& split : layout.splits()) {
    spec.dims.push_back({.axes = split.axes, .wildcard = split.wildcard});
  }
  return spec;
}

Layout from_jax(const PartitionSpec& spec, const NotationContext& context) {
  const Mesh& mesh = foreign::need_mesh(kJax, context);
  std::vector<Split> splits = spec.dims;
  splits.resize(foreign::rank_of(kJax, std::ssize(splits), context));
  Layout layout(std::move(splits), mesh, {.axes = spec.unreduced});
  foreign::check_tiled(kJax, layout, context);
  check_even(layout, context);
  return layout;
}

std::string to_string(const PartitionSpec& spec) {
  std::vector<std::string> items;
  for (const Split& dim : spec.dims) {
    const std::vector<std::string> axes = spell_axes(dim.axes);
    if (axes.empty()) {
      items.emplace_back(dim.wildcard == Wildcard::kNone ? "None" : "UNCONSTRAINED");
    } else {
      items.push_back(axes.size() == 1 ? axes[0] : literal::spell_tuple(axes));
    }
  }
  if (spec.unreduced.empty()) return "P" + literal::spell_tuple(items);
  items.push_back(fmt::format("unreduced={{{}}}", fmt::join(spell_axes(spec.unreduced), ", ")));
  return fmt::format("P({})", fmt::join(items, ", "));
}

Layout parse_jax(std::string_view text, const NotationContext& context) {
  Scanner in(kJax, text);
  NotationContext own = context;
  PartitionSpec spec;
  if (Scanner named = in; literal::read_dotted(named) == "NamedSharding") {
    in = named;
    literal::expect(in, "(");
    literal::read_keyword(in);
    own.mesh = read_jax_mesh(in);
    literal::expect(in, ",");
    literal::read_keyword(in);
    spec = read_spec(in, *own.mesh);
    while (in.accept_spaced(",")) literal::skip_value(in);
    literal::expect(in, ")");
  } else {
    spec = read_spec(in, foreign::need_mesh(kJax, context));
  }
  in.expect_end();
  return from_jax(spec, own);
}

Mesh parse_jax_mesh(std::string_view text) {
  Scanner in(kJax, text);
  Mesh mesh = read_jax_mesh(in);
  in.expect_end();
  return mesh;
}

}  // namespace shardmesh
