// The members of Layout that read and write text. `docs/text-forms.md` defines the grammars.

#include <algorithm>

#include <utility>

#include "shardmesh/core/contains.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/scanner.h"
#include "shardmesh/core/text.h"
#include "shardmesh/layout/layout.h"
#include "shardmesh/mesh/mesh_text.h"

namespace shardmesh {
namespace {

constexpr std::string_view kEmpty = "empty_layout";
constexpr std::string_view kStatic = "sharding_specs:";
constexpr std::string_view kParted = "parted:";
constexpr std::string_view kSingle = "maximal:true, mesh:";
constexpr std::string_view kExtended = "shardmesh:";
constexpr std::size_t kUsualLength = 512;

/// What stands between the brackets and after them, read before or after the mesh.
class Body {
 public:
  explicit Body(Scanner& in) : in_(in), start_(in.offset()) {}

  /// TensorFlow's form: specs, each followed by a comma, up to a space.
  void read_specs(LayoutType type) {
    type_ = type;
    Scanner specs = in_.section(" ");
    if (specs.rest() == "scalar,") return;
    while (!specs.done()) {
      const std::size_t offset = specs.offset();
      const std::string spec = specs.bare_name(",");
      if (spec.empty()) specs.fail_expecting("an axis name or 'unsharded'");
      if (spec == "scalar") specs.fail_at(offset, "'scalar' means rank 0, so it stands alone");
      specs.expect(",");
      add(split_from_spec(spec));
      if (!splits_.back().axes.empty()) uses_.push_back({spec, offset});
    }
  }

  /// The short form: "[x*y,_]{sum:z}", "parted[x]" or "single".
  void read_short() {
    if (in_.accept("single")) {
      type_ = LayoutType::kSingleDevice;
      return;
    }
    if (in_.accept_spaced("parted")) type_ = LayoutType::kParted;
    in_.expect("[");
    if (!in_.accept_spaced("]")) {
      do {
        add(read_split());
      } while (in_.accept_spaced(","));
      if (!in_.accept("]")) in_.fail_expecting("',' or ']'");
    }
    if (!in_.accept_spaced("{")) return;
    const std::size_t offset = in_.offset();
    partial_.reduction = in_.validate(offset, [&] { return parse_reduction(in_.word()); });
    if (!in_.accept_spaced(":")) in_.fail_expecting("':'");
    do {
      partial_.axes.push_back(read_axis());
    } while (in_.accept_spaced(","));
    in_.expect("}");
  }

  Layout on(const Mesh& mesh) {
    for (auto use = uses_.begin(); use != uses_.end(); ++use) {
      if (!mesh.contains_dim(use->axis)) {
        in_.fail_at(use->offset, unknown_axis_message(mesh, use->axis));
      }
      if (std::any_of(uses_.begin(), use, [&](const Use& u) { return u.axis == use->axis; })) {
        in_.fail_at(use->offset,
                    fmt::format("axis {} is used twice; keep one of them", quote(use->axis)));
      }
    }
    return in_.validate(start_, [&] { return Layout(splits_, mesh, partial_, type_); });
  }

 private:
  struct Use {
    std::string axis;
    std::size_t offset;
  };

  void add(Split split) {
    if (std::ssize(splits_) == limits::kTensorRank) {
      in_.fail(fmt::format("the rank is above the limit of {}", limits::kTensorRank));
    }
    splits_.push_back(std::move(split));
  }

  std::string read_axis() {
    if (std::ssize(uses_) > limits::kMeshAxes) in_.fail("more axes are used than a mesh can have");
    const std::size_t offset = in_.offset();
    uses_.push_back({in_.name("an axis name or '_'"), offset});
    return uses_.back().axis;
  }

  std::int64_t read_part(std::string_view noun) {
    if (--parts_left_ < 0) in_.fail("there are more sizes and segments than the limits allow");
    return in_.count(noun);
  }

  Dims read_parts(std::string_view noun = "a size") {
    Dims parts;
    do {
      parts.push_back(read_part(noun));
    } while (in_.accept_spaced("+"));
    return parts;
  }

  std::vector<std::vector<Range>> read_ranges() {
    std::vector<std::vector<Range>> pieces;
    do {
      pieces.emplace_back();
      do {
        const std::int64_t start = read_part("the start of a range");
        if (!in_.accept_spaced(":")) in_.fail_expecting("':'");
        pieces.back().push_back({start, in_.count("the stop of a range")});
      } while (in_.accept_spaced("+"));
    } while (in_.accept_spaced("/"));
    return pieces;
  }

  void read_option(Split& split, std::vector<std::string_view>& seen) {
    const std::size_t offset = in_.offset();
    std::string_view option = in_.word();
    if (contains(kSplitRules, option)) {
      split.rule = parse_split_rule(option);
      option = "the rule";
    } else if (option == "repeat") {
      split.repeat = true;
    } else if (option == "block" || option == "sizes" || option == "segments" ||
               option == "ranges") {
      if (!in_.accept_spaced("=")) in_.fail_expecting("'='");
      if (option == "block") split.blocks = read_parts("the block size");
      if (split.blocks.size() == 1) split.block = std::exchange(split.blocks, {})[0];
      if (option == "sizes") split.sizes = read_parts();
      if (option == "segments") split.segments = read_parts();
      if (option == "ranges") split.ranges = read_ranges();
    } else {
      in_.fail_at(offset,
                  "expected flat, balanced, cyclic, zigzag, repeat, block=, sizes=, segments= or "
                  "ranges=");
    }
    if (std::count(seen.begin(), seen.end(), option) > 0) {
      in_.fail_at(offset, fmt::format("{} is given twice", option));
    }
    seen.push_back(option);
  }

  Split read_split() {
    const std::size_t offset = in_.offset();
    const std::string_view word = Scanner(in_).word();
    if (word == "_" || word == "unsharded" || word == "any" || word == "match") {
      in_.word();
      return word == "_" ? Split{} : split_from_spec(word);
    }
    Split split;
    do {
      split.axes.push_back(read_axis());
    } while (in_.accept_spaced("*"));
    if (in_.accept_spaced("(")) {
      std::vector<std::string_view> seen;
      do {
        read_option(split, seen);
      } while (in_.accept_spaced(","));
      in_.expect(")");
    }
    in_.validate(offset, [&] { split.check(); });
    return split;
  }

  Scanner& in_;
  std::size_t start_;
  LayoutType type_ = LayoutType::kStatic;
  std::vector<Split> splits_;
  Partial partial_;
  std::vector<Use> uses_;
  std::int64_t parts_left_ = limits::kDevices + limits::kTensorRank * (2 * limits::kSegments + 1);
};

Layout read_tensorflow(Scanner& in, LayoutType type) {
  Body body(in);
  body.read_specs(type);
  if (!in.accept(" ")) in.fail_expecting("' mesh:' and a mesh");
  in.accept("mesh:");
  return body.on(read_mesh(in));
}

Layout read_extended(Scanner& in) {
  Body body(in);
  body.read_short();
  in.skip_spaces();
  in.expect("mesh:");
  return body.on(read_mesh(in));
}

Layout read_short(Scanner& in) {
  const Mesh mesh = read_short_mesh(in);
  if (!in.accept_spaced(":")) in.fail_expecting("':' and the dimensions, as in 'x=2,y=4:[x,_]'");
  Body body(in);
  body.read_short();
  in.skip_spaces();
  in.expect_end();
  return body.on(mesh);
}

std::string short_body(const Layout& layout) {
  if (layout.is_single_device()) return "single";
  std::vector<std::string> dims;
  for (const Split& split : layout.splits()) dims.push_back(split.to_string());
  std::string out = fmt::format("{}[{}]", layout.type() == LayoutType::kParted ? "parted" : "",
                                fmt::join(dims, ","));
  if (layout.partial().axes.empty()) return out;
  std::vector<std::string> axes;
  for (const std::string& axis : layout.partial().axes) axes.push_back(spell_name(axis));
  return fmt::format("{}{{{}:{}}}", out, name(layout.partial().reduction), fmt::join(axes, ","));
}

}  // namespace

Layout Layout::parse(std::string_view text) {
  Scanner in("Layout", text);
  if (text == kEmpty) return {};
  if (in.accept(kStatic)) return read_tensorflow(in, LayoutType::kStatic);
  if (in.accept(kParted)) return read_tensorflow(in, LayoutType::kParted);
  if (in.accept(kExtended)) return read_extended(in);
  if (in.accept(kSingle)) {
    const std::size_t offset = in.offset();
    const Mesh mesh = read_mesh(in);
    return in.validate(offset, [&] { return on_single_device(mesh); });
  }
  if (const std::size_t stop = text.find_first_of("=:\"");
      stop == std::string_view::npos || text[stop] == ':') {
    in.fail_expecting("a layout such as 'x=2,y=4:[x,_]' or 'sharding_specs:x, mesh:|x=2|*CPU'");
  }
  return read_short(in);
}

std::string Layout::to_string() const {
  if (type() == LayoutType::kEmpty) return std::string(kEmpty);
  if (is_single_device()) return std::string(kSingle) + mesh().to_string();
  std::string out;
  out.reserve(kUsualLength);
  if (is_tensorflow_compatible()) {
    out = type() == LayoutType::kParted ? kParted : kStatic;
    for (const Split& split : splits()) out.append(spec_of(split)) += ',';
  } else {
    out = std::string(kExtended) + short_body(*this);
  }
  append_mesh(mesh(), out.append(" mesh:"));
  return out;
}

std::string Layout::to_short_string() const {
  if (type() == LayoutType::kEmpty) return std::string(kEmpty);
  return mesh().to_short_string() + ':' + short_body(*this);
}

std::string Layout::summary() const {
  if (type() == LayoutType::kEmpty) return std::string(kEmpty);
  return mesh().summary() + ':' + short_body(*this);
}

}  // namespace shardmesh
