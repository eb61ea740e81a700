#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "shardmesh/layout/layout.h"
#include "shardmesh/notation/context.h"

#pragma GCC visibility push(default)
/// One door to every notation, for text that people paste. `docs/notations.md` describes them.
/// The readers throw InvalidArgument; the offset of a ParseError is one into `tidy(pasted)`.
namespace shardmesh {

enum class Notation : std::uint8_t {
  kTensorFlow,
  kShort,
  kProto,  ///< Written in hex; read in hex or as the bytes themselves.
  kJson,
  kTorch,
  kJax,
  kHlo,
  kShardy,
};

/// "tf", "short", "proto", "json", "torch", "jax", "hlo" or "shardy".
std::string_view name(Notation notation);
Notation parse_notation(std::string_view text);

/// The text that the readers go on to parse: unwrapped, taken out of a printout, and with
/// TensorFlow's form back on one line.
std::string tidy(std::string_view pasted);

/// What pasted text looks like, valid or not.
struct TextKind {
  Notation notation;
  bool is_mesh;
};
TextKind classify(std::string_view pasted);

/// Reads a layout in any notation. With a mesh in the context, the short form may be just "[x,_]".
Layout read_layout(std::string_view pasted, const NotationContext& context = {});
Mesh read_mesh(std::string_view pasted);

/// Throws InvalidArgument, saying why, if the notation cannot express it.
std::string write_layout(const Layout& layout, Notation notation,
                         const NotationContext& context = {});
std::string write_mesh(const Mesh& mesh, Notation notation);

}  // namespace shardmesh
#pragma GCC visibility pop
