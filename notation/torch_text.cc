// The parts of torch.h that read and write text.

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/notation/foreign.h"
#include "shardmesh/notation/literal.h"
#include "shardmesh/notation/torch.h"

namespace shardmesh {
namespace {

using Kind = TorchPlacement::Kind;

TorchPlacement read_shard(Scanner& in, bool strided) {
  TorchPlacement placement{.kind = Kind::kShard};
  literal::expect(in, "(");
  const auto argument = [&](std::string_view noun, std::string_view key, std::string_view alias) {
    const std::size_t offset = in.offset();
    const std::string_view found = literal::read_keyword(in);
    if (!found.empty() && found != key && found != alias) {
      in.fail_at(offset, fmt::format("expected '{}='", key));
    }
    return literal::read_integer(in, noun);
  };
  placement.dim = argument("a dimension", "dim", "dim");
  if (strided) {
    literal::expect(in, ",");
    placement.split_factor = argument("a split factor", "sf", "split_factor");
  }
  literal::expect(in, ")");
  return placement;
}

TorchPlacement read_partial(Scanner& in) {
  TorchPlacement placement{.kind = Kind::kPartial};
  if (!in.accept_spaced("(") || in.accept_spaced(")")) return placement;
  literal::read_keyword(in);
  const std::size_t offset = in.offset();
  std::string op(in.word());
  if (op.empty()) op = literal::read_string(in, "a reduction");
  placement.reduction = in.validate(offset, [&] { return parse_torch_reduction(op); });
  literal::expect(in, ")");
  return placement;
}

TorchPlacement read_placement(Scanner& in) {
  // The short spellings run together, as in "RS(0)".
  if (!in.rest().starts_with("Replicate") && in.accept("R")) return {};
  const std::size_t offset = in.offset();
  const std::string_view word = literal::read_dotted(in);
  if (word == "Shard" || word == "S") return read_shard(in, false);
  if (word == "_StridedShard" || word == "_S") return read_shard(in, true);
  if (word == "Partial" || word == "P") return read_partial(in);
  if (word != "Replicate") {
    in.fail_at(offset, "expected Shard, _StridedShard, Replicate or Partial; no other converts");
  }
  if (in.accept_spaced("(")) literal::expect(in, ")");
  return {};
}

/// `turns` gets the k of each "S(0)[k]", which says when that axis cuts; 0 where there is none.
std::vector<TorchPlacement> read_placements(Scanner& in, Dims& turns) {
  const std::string_view close = literal::accept_bracket(in);
  std::vector<TorchPlacement> placements;
  const auto has_ended = [&] {
    in.skip_spaces();
    return in.done() || in.rest().starts_with("on ") || in.rest().starts_with(')');
  };
  while (close.empty() ? !has_ended() : !in.accept_spaced(close)) {
    if (in.done()) in.fail_expecting("a closing bracket");
    if (std::ssize(placements) == limits::kMeshAxes) in.fail("there are too many placements");
    placements.push_back(read_placement(in));
    turns.push_back(0);
    if (in.accept("[")) {
      turns.back() = in.count("the axis's turn");
      literal::expect(in, "]");
    }
    in.accept_spaced(",");
  }
  return placements;
}

/// Reorders each dimension's axes by their turns.
Layout in_turn(const Layout& layout, const std::vector<TorchPlacement>& placements,
               const Dims& turns) {
  const Mesh& mesh = layout.mesh();
  const auto earlier = [&](const std::string& a, const std::string& b) {
    return turns[mesh.axis_index(a)] < turns[mesh.axis_index(b)];
  };
  const auto strided = [&](const std::string& axis) {
    return placements[mesh.axis_index(axis)].split_factor > 1;
  };
  std::vector<Split> splits = layout.splits();
  for (Split& split : splits) {
    if (std::is_sorted(split.axes.begin(), split.axes.end(), earlier)) continue;
    if (std::any_of(split.axes.begin(), split.axes.end(), strided)) {
      fail("PyTorch: split factors and [turns] give {} different orders; keep one of the two",
           split.to_string());
    }
    std::stable_sort(split.axes.begin(), split.axes.end(), earlier);
  }
  return {std::move(splits), mesh, layout.partial()};
}

/// Collects the arguments of a DeviceMesh's repr, whose order has changed between versions.
class MeshArguments {
 public:
  explicit MeshArguments(Scanner& in) : in_(in), start_(in.offset()) {
    if (literal::read_dotted(in) != "DeviceMesh") in.fail_at(start_, "expected 'DeviceMesh'");
    literal::expect(in, "(");
    literal::read_items(in, ")", [&] { read_argument(); });
  }

  Mesh mesh() {
    std::vector<MeshAxis> axes;
    if (sizes_.empty() || (!names_.empty() && names_.size() != sizes_.size()) ||
        (!strides_.empty() && strides_.size() != sizes_.size())) {
      in_.fail_at(start_, "the mesh's sizes, names and strides do not match");
    }
    for (std::size_t a = 0; a < sizes_.size(); ++a) {
      axes.push_back({names_.empty() ? fmt::format("dim{}", a) : names_[a], sizes_[a]});
    }
    return in_.validate(start_, [&] {
      Mesh plain = Mesh::local(axes, type_);
      if (ranks_.empty() && !strides_.empty()) ranks_ = strided_ranks(plain);
      return ranks_.empty() ? plain : foreign::numbered_mesh(axes, ranks_, type_);
    });
  }

 private:
  Dims strided_ranks(const Mesh& mesh) const {
    Dims ranks(mesh.size());
    for (std::int64_t p = 0; p < mesh.size(); ++p) {
      const Dims location = mesh.device_location(p);
      for (std::size_t a = 0; a < location.size(); ++a) {
        ranks[p] += location[a] * std::min<std::int64_t>(strides_[a], std::int64_t{1} << 31);
      }
    }
    return ranks;
  }

  void read_argument() {
    const std::string_view key = literal::read_keyword(in_);
    if (key == "stride" || in_.accept_spaced("stride:")) {
      strides_ = literal::read_counts(in_, "a stride");
    } else if (key == "mesh_dim_names") {
      names_ = literal::read_strings(in_, "an axis name");
    } else if (in_.accept_spaced("Mesh:") || in_.rest().starts_with('[')) {
      read_ranks(0);
    } else if (in_.accept_spaced("(")) {
      literal::read_items(in_, ")", [&] {
        if (const auto name = literal::read_keyword(in_); !name.empty()) names_.emplace_back(name);
        sizes_.push_back(in_.count("an axis size"));
      });
    } else {
      in_.accept_spaced("device:");
      type_ = literal::read_string(in_, "a device type") == "cpu" ? "CPU" : "GPU";
    }
  }

  void read_ranks(std::size_t depth) {
    const std::size_t offset = in_.offset();
    if (!in_.accept_spaced("[")) return ranks_.push_back(in_.count("a rank"));
    if (depth == limits::kMeshAxes) in_.fail("these lists are nested too deeply");
    if (sizes_.size() == depth) sizes_.push_back(0);
    std::int64_t count = 0;
    const auto read_item = [&] {
      if (std::ssize(ranks_) == limits::kDevices) in_.fail("there are too many ranks");
      read_ranks(depth + 1);
      ++count;
    };
    literal::read_items(in_, "]", read_item, limits::kDevices);
    if (sizes_[depth] != 0 && sizes_[depth] != count) in_.fail_at(offset, "this list is ragged");
    sizes_[depth] = count;
  }

  Scanner& in_;
  std::size_t start_;
  std::string_view type_ = "CPU";
  std::vector<std::string> names_;
  Dims sizes_;
  Dims strides_;
  Dims ranks_;
};

/// All that one printout has.
class Printout {
 public:
  explicit Printout(std::string_view text) : in_("PyTorch", text) {
    if (in_.accept("Spec(")) {
      read_spec();
    } else if (in_.accept("DTensorSpec(")) {
      literal::read_items(in_, ")", [&] { read_field(); });
    } else {
      if (literal::seek(in_, "DeviceMesh(")) {
        mesh_ = MeshArguments(in_).mesh();
        in_.accept_spaced(",");
      }
      if (literal::seek(in_, "placements=")) in_.accept("placements=");
      placements_ = read_placements(in_, turns_);
      if (text.starts_with("DTensor(")) literal::expect(in_, ")");
    }
    in_.expect_end();
  }

  const Stated& stated() const { return stated_; }
  Layout layout(NotationContext context) const {
    if (mesh_) context.mesh = mesh_;
    if (!context.shape) context.shape = stated_.shape;
    return in_turn(from_torch(placements_, context), placements_, turns_);
  }

 private:
  /// "Spec(f32[8, 4](S(0)R))" or, before PyTorch 2.10, "Spec(S(0)R on (8, 4))". Errors add a mesh.
  void read_spec() {
    Scanner ahead = in_;
    if (const std::string_view word = ahead.word();
        word != "R" && !word.empty() && ahead.accept("[")) {
      stated_.dtype = in_.word().substr(0, limits::kNameBytes);
      stated_.shape = literal::read_counts(in_, "a size");
    }
    in_.accept("unknown dtype");
    in_.accept("unknown shape");
    placements_ = read_placements(in_, turns_);
    if (in_.accept_spaced("on") && !in_.accept("unknown shape"))
      stated_.shape = literal::read_counts(in_, "a size");
    literal::expect(in_, ")");
    if (in_.accept_spaced("on")) mesh_ = MeshArguments(in_).mesh();
  }

  /// Of a DTensorSpec, or of the TensorMeta in it.
  void read_field(bool is_nested = false) {
    const std::string_view key = literal::read_keyword(in_);
    if (key == "mesh") {
      mesh_ = MeshArguments(in_).mesh();
    } else if (key == "placements") {
      turns_.clear();
      placements_ = read_placements(in_, turns_);
    } else if (key == "tensor_meta" && !is_nested && in_.accept("TensorMeta(")) {
      literal::read_items(in_, ")", [&] { read_field(/*is_nested=*/true); });
    } else if (key == "shape") {
      const bool wrapped = in_.accept("torch.Size(");
      stated_.shape = literal::read_counts(in_, "a size");
      if (wrapped) literal::expect(in_, ")");
    } else if (key == "dtype") {
      stated_.dtype = literal::read_dotted(in_);
    } else if (key == "shard_order" && in_.accept_spaced("(")) {
      literal::read_items(in_, ")", [&] { read_order(); });
    } else {
      literal::skip_value(in_);
    }
  }

  /// "ShardOrderEntry(tensor_dim=0, mesh_dims=(1, 0))". Split factors say it for themselves.
  void read_order() {
    if (!literal::seek(in_, "mesh_dims=")) in_.fail_expecting("'mesh_dims='");
    literal::read_keyword(in_);
    const Dims axes = literal::read_counts(in_, "a mesh dimension");
    if (std::ranges::any_of(axes, [&](std::int64_t axis) { return axis >= std::ssize(turns_); }))
      in_.fail("this order has a mesh dimension with no placement");
    literal::expect(in_, ")");
    if (std::ranges::any_of(axes, [&](std::int64_t a) { return placements_[a].split_factor > 1; }))
      return;
    for (std::int64_t turn = 0; turn < std::ssize(axes); ++turn) turns_[axes[turn]] = turn;
  }

  Scanner in_;
  std::optional<Mesh> mesh_;
  std::vector<TorchPlacement> placements_;
  Dims turns_;
  Stated stated_;
};

}  // namespace

std::string to_string(const std::vector<TorchPlacement>& placements) {
  std::vector<std::string> items;
  for (const TorchPlacement& p : placements) {
    if (p.kind == Kind::kReplicate) {
      items.emplace_back("Replicate()");
    } else if (p.kind == Kind::kPartial) {
      items.push_back(fmt::format("Partial({})", torch_name(p.reduction)));
    } else if (p.split_factor == 1) {
      items.push_back(fmt::format("Shard(dim={})", p.dim));
    } else {
      items.push_back(fmt::format("_StridedShard(dim={}, sf={})", p.dim, p.split_factor));
    }
  }
  return literal::spell_tuple(items);
}

Layout parse_torch(std::string_view text, const NotationContext& context) {
  return Printout(text).layout(context);
}

Stated stated_in_torch(std::string_view text) {
  if (!text.starts_with("Spec(") && !text.starts_with("DTensorSpec(")) return {};
  try {
    return Printout(text).stated();
  } catch (const InvalidArgument&) {
    return {};
  }
}

Mesh parse_torch_mesh(std::string_view text) {
  Scanner in("PyTorch", text);
  Mesh mesh = MeshArguments(in).mesh();
  in.expect_end();
  return mesh;
}

}  // namespace shardmesh
