#include "shardmesh/notation/notation.h"

#include <algorithm>
#include <array>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/scanner.h"
#include "shardmesh/core/text.h"
#include "shardmesh/notation/foreign.h"
#include "shardmesh/notation/hlo.h"
#include "shardmesh/notation/jax.h"
#include "shardmesh/notation/json.h"
#include "shardmesh/notation/shardy.h"
#include "shardmesh/notation/tidy_text.h"
#include "shardmesh/notation/torch.h"
#include "shardmesh/proto/convert.h"

namespace shardmesh {
namespace {

constexpr std::array<std::string_view, 8> kNames = {"tf",    "short", "proto", "json",
                                                    "torch", "jax",   "hlo",   "shardy"};

std::string to_hex(std::string_view bytes) {
  std::string hex;
  for (const char c : bytes) hex += fmt::format("{:02x}", static_cast<unsigned char>(c));
  return hex;
}

/// Refuses text past the limit before it is copied.
TidyText tidy_copy(std::string_view pasted) {
  return TidyText(std::string(Scanner("Text", pasted).rest()));
}

/// The short form without its mesh.
Layout read_on_mesh(const std::string& text, const Mesh& mesh) {
  const std::string prefix = mesh.summary() + ':';
  try {
    const Layout read = Layout::parse(prefix + text);
    return {read.splits(), mesh, read.partial(), read.type()};
  } catch (const ParseError& error) {
    Scanner("Layout", text)
        .fail_at(std::max(error.offset(), prefix.size()) - prefix.size(), error.cause());
  }
}

void note_device_order(const Mesh& mesh, Notation notation, const NotationContext& context) {
  const bool is_xla = notation == Notation::kHlo || notation == Notation::kShardy;
  if (!context.on_note || (is_xla && context.numbering == Numbering::kDevices)) return;
  const Dims numbers = device_numbers(mesh);
  if (!std::is_sorted(numbers.begin(), numbers.end())) {
    context.note("this text numbers mesh positions, so the order of the devices does not show");
  }
}

Layout parse_layout(const TidyText& tidied, const NotationContext& context) {
  const std::string& text = tidied.text();
  if (text.empty()) fail("Layout: the text is empty; give a layout such as 'x=2,y=4:[x,_]'");
  if (tidied.kind().is_mesh) {
    fail("Layout: {} is only a mesh; give a layout on it, such as 'x=2,y=4:[x,_]'",
         read_mesh(tidied).summary());
  }
  switch (tidied.kind().notation) {
    case Notation::kProto:
      return layout_from_proto(tidied.proto());
    case Notation::kJson:
      return parse_json(text, context);
    case Notation::kTorch:
      return parse_torch(text, context);
    case Notation::kJax:
      return parse_jax(text, context);
    case Notation::kHlo:
      return parse_hlo(text, context);
    case Notation::kShardy:
      return parse_shardy(text, context);
    default:
      if (!text.starts_with('[')) return Layout::parse(text);
      return read_on_mesh(text, foreign::need_mesh("Layout", context));
  }
}

}  // namespace

std::string_view name(Notation notation) { return kNames.at(static_cast<std::size_t>(notation)); }

Notation parse_notation(std::string_view text) {
  return static_cast<Notation>(choose("notation", text, kNames));
}

std::string tidy(std::string_view pasted) {
  const TidyText tidied = tidy_copy(pasted);
  return tidied.is_bytes() ? to_hex(tidied.text()) : tidied.text();
}

TextKind classify(std::string_view pasted) { return tidy_copy(pasted).kind(); }

Layout read_layout(std::string_view pasted, const NotationContext& context) {
  return read_layout(tidy_copy(pasted), context);
}

Mesh read_mesh(std::string_view pasted) { return read_mesh(tidy_copy(pasted)); }

Layout read_layout(const TidyText& tidied, const NotationContext& context) {
  const Stated& stated = tidied.stated();
  const auto refuse_shape = [&] {
    fail("Layout: the text has shape {}, but shape {} is given; leave that out",
         to_string(stated.shape.value_or(Dims())), to_string(context.shape.value_or(Dims())));
  };
  const bool differs = stated.shape && context.shape && stated.shape != context.shape;
  if (differs && !stated.may_be_local) refuse_shape();
  NotationContext own = tidied.complete(context);
  Layout layout = parse_layout(tidied, own);
  if (differs && layout.shard_shape(context.shape.value_or(Dims()), 0) != stated.shape)
    refuse_shape();
  if (!stated.is_jax) return layout;
  own.mesh = layout.mesh();
  return from_jax({.dims = layout.splits(), .unreduced = layout.partial().axes}, own);
}

void check_stated_mesh(const Layout& read, const Mesh& given) {
  const Mesh& stated = read.mesh();
  const auto differs = [&](const MeshAxis& axis) {
    return given.contains_dim(axis.name) && given.dim_size(axis.name) != axis.size;
  };
  if (std::ranges::none_of(stated.axes(), differs)) return;
  fail("Layout: the text has mesh {}, but mesh {} is given; leave that out", stated.summary(),
       given.summary());
}

Mesh read_mesh(const TidyText& tidied) {
  const std::string& text = tidied.text();
  switch (tidied.kind().notation) {
    case Notation::kProto:
      return mesh_from_proto(tidied.proto());
    case Notation::kJson:
      return parse_json_mesh(text);
    case Notation::kTorch:
      return parse_torch_mesh(text);
    case Notation::kJax:
      return parse_jax_mesh(text);
    case Notation::kShardy:
      return parse_shardy_mesh(text);
    default:
      return Mesh::parse(text);
  }
}

std::string write_layout(const Layout& layout, Notation notation, const NotationContext& context) {
  if (notation >= Notation::kTorch) note_device_order(layout.mesh(), notation, context);
  switch (notation) {
    case Notation::kTensorFlow:
      if (!layout.is_tensorflow_compatible()) {
        foreign::refuse("TensorFlow", layout,
                        "it has one axis on a dimension at most, with no options and no pending "
                        "reduction; use the short form");
      }
      return layout.to_string();
    case Notation::kProto:
      return to_hex(to_proto(layout));
    case Notation::kJson:
      return to_json(layout).text();
    case Notation::kTorch:
      return to_string(to_torch(layout, context));
    case Notation::kJax:
      return to_string(to_jax(layout, context));
    case Notation::kHlo:
      return to_hlo(layout, context);
    case Notation::kShardy:
      return to_shardy(layout, context);
    default:
      return layout.to_short_string();
  }
}

std::string write_mesh(const Mesh& mesh, Notation notation) {
  if (notation == Notation::kTensorFlow) return mesh.to_string();
  if (notation == Notation::kShort) return mesh.to_short_string();
  if (notation == Notation::kProto) return to_hex(to_proto(mesh));
  if (notation == Notation::kJson) return to_json(mesh).text();
  fail("Mesh: {} is only a mesh, which converts to tf, short, proto or json; for {}, give a layout",
       mesh.summary(), name(notation));
}

}  // namespace shardmesh
