#include "shardmesh/device/collective_ops.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "shardmesh/collectives/communicator.h"
#include "shardmesh/collectives/session.h"
#include "shardmesh/core/contains.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/limits.h"
#include "shardmesh/core/text.h"
#include "shardmesh/device/exec/engine.h"
#include "shardmesh/device/exec/request.h"
#include "shardmesh/device/tensor/aliases.h"
#include "shardmesh/device/views.h"
#include "shardmesh/device/worker.h"
#include "shardmesh/layout/partition.h"
#include "shardmesh/mesh/mesh_text.h"

namespace shardmesh {
namespace {

/// Gives each component two leading dimensions of size 1, or drops them.
std::int64_t add_two_dims(std::size_t /*c*/, TensorForm& form) {
  form.shape.insert(form.shape.begin(), 2, 1);
  form.strides.insert(form.strides.begin(), 2, 0);
  return 0;
}
std::int64_t drop_two_dims(std::size_t /*c*/, TensorForm& form) {
  for (Dims* dims : {&form.shape, &form.strides}) dims->erase(dims->begin(), dims->begin() + 2);
  return 0;
}

/// Puts the box at each position of one layout where the other has that of `target_of(position)`.
template <class TargetOf>
Mosaic move_components(const Dims& shape, const Layout& from, const Layout& to,
                       TargetOf target_of) {
  std::vector<std::array<Partition, 2>> dims;
  for (std::int64_t d = 0; d < std::ssize(shape); ++d) {
    dims.push_back({Partition(from.mesh(), from.split(d), shape[d]),
                    Partition(to.mesh(), to.split(d), shape[d])});
  }
  const Dims strides = dense_strides(shape);
  std::vector<Mosaic::Patch> patches;
  for (std::int64_t p = 0; p < from.mesh().num_positions(); ++p) {
    Region box;
    for (std::size_t d = 0; d < dims.size(); ++d) {
      const auto& [before, after] = dims[d];
      const Range held = before.range(0, before.piece_of(p));
      box.from += held.start * strides[d];
      box.to += after.range(0, after.piece_of(target_of(p))).start * strides[d];
      box.axes.push_back({held.size(), strides[d], strides[d]});
    }
    if (box.num_elements() > 0) patches.push_back({std::move(box)});
  }
  return {shape, std::move(patches)};
}

/// One collective, as a relayout.
///
/// A broadcast and a permutation move components, and replicas need not be equal for them. So they
/// see the tensor *stacked*: with one leading dimension over the other axes that split nothing, and
/// a second over those of the group. A broadcast is then `stacked[:, root:root+1]`, replicated.
class Collective {
 public:
  Collective(std::string_view operation, const DTensor& tensor, const Axes& axes)
      : operation_(operation),
        tensor_(tensor),
        layout_(tensor.layout()),
        axes_(axes),
        splits_(layout_.splits()),
        partial_(layout_.partial()),
        source_(tensor) {
    Session::current()->bind(operation, layout_.mesh());
    if (axes.empty()) fail("{}: no mesh axis is given; name one or more", operation);
    for (const std::string& axis : axes) {
      const std::optional<int> index = layout_.mesh().find_axis(axis);
      if (!index) fail("{}: {}", operation, unknown_axis_message(layout_.mesh(), axis));
      if (std::count(axes.begin(), axes.end(), axis) > 1) {
        fail("{}: axis {} is given twice; give it once", operation, quote(axis));
      }
      group_.add(layout_.mesh(), *index);
    }
  }

  void reduce(std::optional<Reduction> reduction) {
    require_unsplit();
    if (!partial_.axes.empty() && reduction && *reduction != partial_.reduction) {
      fail("{}: layout {} has a pending '{}', which '{}' cannot pass; resolve that first",
           operation_, layout_.summary(), name(partial_.reduction), name(*reduction));
    }
    Partial pending{partial_.axes, reduction.value_or(partial_.reduction)};
    for (const std::string& axis : axes_) {
      if (!contains(pending.axes, axis)) pending.axes.push_back(axis);
      std::erase(partial_.axes, axis);
    }
    const Layout seen(splits_, layout_.mesh(), pending);
    if (seen != layout_) source_ = alias(tensor_, tensor_.shape(), seen);
  }

  void gather() {
    for (const std::string& axis : axes_) {
      const std::optional<std::size_t> dim = dim_split_by(axis);
      if (!dim) {
        fail("{}: axis {} splits no dimension of layout {}; name one that does", operation_,
             quote(axis), layout_.summary());
      }
      Split& split = splits_[*dim];
      std::erase(split.axes, axis);
      split.sizes.clear();
      split.ranges.clear();
      if (split.axes.empty()) split = {};
    }
  }

  void scatter(std::int64_t dim) {
    Split& split = splits_[resolve_dim(operation_, tensor_.shape(), dim)];
    split.axes.insert(split.axes.end(), axes_.begin(), axes_.end());
    split.sizes.clear();
    split.ranges.clear();
  }

  void broadcast(std::int64_t root) {
    require_unsplit();
    if (root < 0 || root >= group_.size()) {
      fail("broadcast: the root is {}, but a group has {} members; they count from 0", root,
           group_.size());
    }
    const DTensor all = stack_up(splits_, tensor_.shape());
    source_ = slice(all, {Slice(), Slice{root, root + 1}});
    std::vector<Split> splits = all.layout().splits();
    splits[1] = {};
    stacked_ = Layout(splits, layout_.mesh());
  }

  void permute(const Dims& targets) {
    Dims members(group_.size());
    std::iota(members.begin(), members.end(), 0);
    Dims sorted = targets;
    std::sort(sorted.begin(), sorted.end());
    if (sorted != members) {
      fail("permute: targets {} must list each of the group's members 0 to {} once",
           to_string(targets), group_.size() - 1);
    }
    const auto target_of = [&](std::int64_t p) {
      const std::int64_t member = group_.index_of(p);
      return p - group_.offset_of(member) + group_.offset_of(targets[member]);
    };
    // With the pieces of each dimension end to end, every component is one box.
    std::vector<Split> before;
    std::vector<Split> after;
    Dims shape;
    for (std::size_t d = 0; d < splits_.size(); ++d) {
      const auto [old, landed] = permute_sizes(d, target_of);
      const Axes& axes = splits_[d].axes;
      before.push_back(axes.empty() ? Split() : Split{.axes = axes, .sizes = old});
      after.push_back(axes.empty() ? Split() : Split{.axes = axes, .sizes = landed});
      shape.push_back(std::reduce(old.begin(), old.end()));
    }
    const DTensor all = stack_up(before, shape);
    after.insert(after.begin(), all.layout().splits().begin(), all.layout().splits().begin() + 2);
    stacked_ = Layout(after, layout_.mesh());
    source_ = View({all}, move_components(all.shape(), all.layout(), *stacked_, target_of));
  }

  DTensor run(const RelayoutOptions& options, Device& device) const {
    const Layout layout(splits_, layout_.mesh(), partial_, layout_.type());
    const Request request{
        source_, {}, stacked_.value_or(layout), options.dtype.value_or(tensor_.dtype())};
    const DTensor result = Engine::of(device).run(operation_, {&request, 1}, options)[0];
    return stacked_ ? alias(result, tensor_.shape(), layout, drop_two_dims) : result;
  }

 private:
  std::optional<std::size_t> dim_split_by(const std::string& axis) const {
    for (std::size_t d = 0; d < splits_.size(); ++d) {
      if (contains(splits_[d].axes, axis)) return d;
    }
    return std::nullopt;
  }

  void require_unsplit() const {
    for (const std::string& axis : axes_) {
      if (const auto dim = dim_split_by(axis)) {
        fail(
            "{}: axis {} splits dimension {} of layout {}, so its devices hold different "
            "elements; name an axis that replicates or is pending",
            operation_, quote(axis), *dim, layout_.summary());
      }
    }
  }

  /// The components, as those of a tensor with these splits and this shape, stacked.
  DTensor stack_up(std::vector<Split> splits, Dims shape) const {
    const Mesh& mesh = layout_.mesh();
    Axes others = mesh.dim_names();
    Axes own = axes_;
    std::erase_if(others,
                  [&](const auto& axis) { return dim_split_by(axis) || contains(axes_, axis); });
    std::erase_if(own, [&](const auto& axis) { return dim_split_by(axis); });
    splits.insert(splits.begin(), {Split{others}, Split{own}});
    shape.insert(shape.begin(), {AxisSet(mesh, others).size(), AxisSet(mesh, own).size()});
    return alias(tensor_, shape, Layout(std::move(splits), mesh), add_two_dims);
  }

  /// The sizes of a dimension's pieces, before and after.
  template <class TargetOf>
  std::pair<Dims, Dims> permute_sizes(std::size_t dim, TargetOf target_of) {
    const Partition partition(layout_.mesh(), splits_[dim], tensor_.shape()[dim]);
    Dims before(partition.num_pieces());
    for (std::int64_t k = 0; k < std::ssize(before); ++k) before[k] = partition.piece_size(k);
    Dims after(before.size(), -1);
    bool fits = true;
    for (std::int64_t p = 0; p < layout_.mesh().num_positions(); ++p) {
      const std::int64_t size = before[partition.piece_of(p)];
      std::int64_t& landed = after[partition.piece_of(target_of(p))];
      fits = fits && (landed < 0 || landed == size);
      landed = size;
    }
    const auto permuted = [&](const std::string& axis) { return contains(axes_, axis); };
    const bool repeats = splits_[dim].repeat &&
                         std::any_of(splits_[dim].axes.begin(), splits_[dim].axes.end(), permuted);
    if (!fits || repeats) {
      fail(
          "permute: the shards of layout {} would no longer tile dimension {}; permute over the "
          "axes of one dimension that has no repeats, or use even shards",
          layout_.summary(), dim);
    }
    if (after != before) splits_[dim] = {.axes = splits_[dim].axes, .sizes = after};
    return {before, after};
  }

  std::string_view operation_;
  const DTensor& tensor_;
  const Layout& layout_;
  const Axes& axes_;
  AxisSet group_;
  std::vector<Split> splits_;  // Of the result, as is `partial_`.
  Partial partial_;
  View source_;
  std::optional<Layout> stacked_;  // That of the result, if the source is stacked.
};

/// Returns `run(tensor)`, which stacks it. Near the limit on the rank, a dimension of size 1 makes
/// room.
DTensor with_room(const DTensor& tensor, const std::function<DTensor(const DTensor&)>& run) {
  const Layout& layout = tensor.layout();
  std::int64_t d = 0;
  while (d < layout.rank() && (tensor.shape()[d] != 1 || !layout.split(d).axes.empty())) ++d;
  if (layout.rank() + 2 <= limits::kTensorRank || d == layout.rank()) return run(tensor);
  const auto reformed = [](const DTensor& old, const auto& edit) {
    Dims shape = old.shape();
    std::vector<Split> splits = old.layout().splits();
    edit(shape, 1);
    edit(splits, Split());
    return alias(old, shape,
                 Layout(splits, old.layout().mesh(), old.layout().partial(), old.layout().type()),
                 [&](std::size_t /*c*/, TensorForm& form) {
                   edit(form.shape, 1);
                   edit(form.strides, 1);
                   return 0;
                 });
  };
  const DTensor lower =
      reformed(tensor, [&](auto& list, const auto&) { list.erase(list.begin() + d); });
  return reformed(with_room(lower, run),
                  [&](auto& list, const auto& entry) { list.insert(list.begin() + d, entry); });
}

/// `Device::synchronize`, but for failures of other groups, which are not a barrier's concern.
void finish_work() {
  Worker::synchronize_all();
  Session::current()->finish_work();
}

}  // namespace

DTensor all_reduce(const DTensor& tensor, const Axes& axes, std::optional<Reduction> reduction,
                   const RelayoutOptions& options, Device& device) {
  Collective collective("all_reduce", tensor, axes);
  collective.reduce(reduction);
  return collective.run(options, device);
}

DTensor reduce_scatter(const DTensor& tensor, const Axes& axes, std::int64_t dim,
                       std::optional<Reduction> reduction, const RelayoutOptions& options,
                       Device& device) {
  Collective collective("reduce_scatter", tensor, axes);
  collective.reduce(reduction);
  collective.scatter(dim);
  return collective.run(options, device);
}

DTensor all_gather(const DTensor& tensor, const Axes& axes, const RelayoutOptions& options,
                   Device& device) {
  Collective collective("all_gather", tensor, axes);
  collective.gather();
  return collective.run(options, device);
}

DTensor all_to_all(const DTensor& tensor, const Axes& axes, std::int64_t dim,
                   const RelayoutOptions& options, Device& device) {
  Collective collective("all_to_all", tensor, axes);
  collective.gather();
  collective.scatter(dim);
  return collective.run(options, device);
}

DTensor broadcast(const DTensor& tensor, const Axes& axes, std::int64_t root,
                  const RelayoutOptions& options, Device& device) {
  return with_room(tensor, [&](const DTensor& source) {
    Collective collective("broadcast", source, axes);
    collective.broadcast(root);
    return collective.run(options, device);
  });
}

DTensor permute(const DTensor& tensor, const Axes& axes, const Dims& targets,
                const RelayoutOptions& options, Device& device) {
  return with_room(tensor, [&](const DTensor& source) {
    Collective collective("permute", source, axes);
    collective.permute(targets);
    return collective.run(options, device);
  });
}

// An all-gather of one byte from each device.
void barrier() {
  finish_work();
  const auto session = Session::current();
  if (session->links() == nullptr) return;
  const std::vector<std::int32_t> everyone = session->links()->monitor().everyone();
  const auto call = std::make_shared<const Operation>(
      Operation{Hasher().add_text("barrier").value(), everyone, "barrier of all processes"});
  session->communicator(everyone).consult(call, "", [](const auto&) { return ""; });
}

void barrier(const Mesh& mesh, const Axes& axes, Device& device) {
  finish_work();
  if (mesh.axes().empty() && axes.empty()) return;
  const Axes over = axes.empty() ? mesh.dim_names() : axes;
  const Layout bytes({Split{over}}, mesh);
  const DTensor tokens = device.empty({bytes.num_shards(0)}, DType::kUInt8, bytes);
  Collective collective("barrier", tokens, over);
  collective.gather();
  collective.run({}, device);
  finish_work();
}

}  // namespace shardmesh
