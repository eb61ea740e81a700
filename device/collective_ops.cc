#include "shardmesh/device/collective_ops.h"

#include <algorithm>
#include <numeric>

#include "shardmesh/collectives/communicator.h"
#include "shardmesh/collectives/session.h"
#include "shardmesh/core/contains.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"
#include "shardmesh/core/text.h"
#include "shardmesh/device/exec/request.h"
#include "shardmesh/device/worker.h"
#include "shardmesh/layout/partition.h"
#include "shardmesh/mesh/mesh_text.h"

namespace shardmesh {
namespace {

/// One collective: edits the layouts that the planner sees on each side, then runs.
class Collective {
 public:
  Collective(std::string_view operation, const DTensor& tensor, const Axes& axes)
      : operation_(operation),
        tensor_(tensor),
        layout_(tensor.layout()),
        axes_(axes),
        splits_(layout_.splits()),
        partial_(layout_.partial()),
        bound_(Session::current()->bind(operation, layout_.mesh())) {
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
    from_ = {Layout(splits_, layout_.mesh(), pending), bound_->placement, bound_->positions};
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
      if (split.axes.empty()) split = {};
    }
  }

  void scatter(std::int64_t dim) {
    Split& split = splits_[resolve_dim(operation_, tensor_.shape(), dim)];
    split.axes.insert(split.axes.end(), axes_.begin(), axes_.end());
    split.sizes.clear();
  }

  void broadcast(std::int64_t root) {
    require_unsplit();
    if (root < 0 || root >= group_.size()) {
      fail("broadcast: the root is {}, but a group has {} members; they count from 0", root,
           group_.size());
    }
    std::vector<Slot> slots = bound_->placement.slots();
    for (std::int64_t p = 0; p < std::ssize(slots); ++p) {
      if (group_.index_of(p) != root) slots[p].host = -1;
    }
    const Layout seen = without_replicas(axes_);
    from_ = {seen, Placement(slots), bound_->positions};
    to_ = {seen, bound_->placement, bound_->positions};
  }

  // Each source device poses as the position that its component goes to.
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
    std::vector<Slot> slots = bound_->placement.slots();
    for (std::int64_t p = 0; p < std::ssize(slots); ++p) slots[target_of(p)] = bound_->placement[p];
    for (std::size_t d = 0; d < splits_.size(); ++d) permute_sizes(d, target_of);
    Dims positions = bound_->positions;
    std::transform(positions.begin(), positions.end(), positions.begin(), target_of);
    const Layout seen = without_replicas({});
    from_ = {seen, Placement(slots), positions};
    to_ = {seen, bound_->placement, bound_->positions};
  }

  DTensor run(const RelayoutOptions& options, Device& device) const {
    const Request request{&tensor_,
                          nullptr,
                          Layout(splits_, layout_.mesh(), partial_, layout_.type()),
                          options.dtype.value_or(tensor_.dtype()),
                          from_,
                          to_};
    return device.run(operation_, {&request, 1}, options)[0];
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

  /// With every unsplit axis but `except` pending. On both sides, that keeps the planner from
  /// taking one replica for another.
  Layout without_replicas(const Axes& except) const {
    Partial all{layout_.mesh().dim_names()};
    std::erase_if(all.axes,
                  [&](const auto& axis) { return dim_split_by(axis) || contains(except, axis); });
    return {splits_, layout_.mesh(), all};
  }

  template <class TargetOf>
  void permute_sizes(std::size_t dim, TargetOf target_of) {
    const Partition partition(layout_.mesh(), splits_[dim], tensor_.shape()[dim]);
    Dims before(partition.num_pieces());
    for (std::int64_t k = 0; k < std::ssize(before); ++k) before[k] = partition.piece_size(k);
    Dims after(before.size(), -1);
    bool fits = true;
    for (std::int64_t p = 0; p < bound_->placement.size(); ++p) {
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
  }

  std::string_view operation_;
  const DTensor& tensor_;
  const Layout& layout_;
  const Axes& axes_;
  AxisSet group_;
  std::vector<Split> splits_;  // Of the result, as is `partial_`.
  Partial partial_;
  std::shared_ptr<const BoundMesh> bound_;
  std::optional<Disguise> from_;
  std::optional<Disguise> to_;
};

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
  Collective collective("broadcast", tensor, axes);
  collective.broadcast(root);
  return collective.run(options, device);
}

DTensor permute(const DTensor& tensor, const Axes& axes, const Dims& targets,
                const RelayoutOptions& options, Device& device) {
  Collective collective("permute", tensor, axes);
  collective.permute(targets);
  return collective.run(options, device);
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
