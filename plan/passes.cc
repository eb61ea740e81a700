#include "shardmesh/plan/passes.h"

#include <algorithm>

#include "shardmesh/core/fail.h"
#include "shardmesh/plan/rounds.h"

namespace shardmesh {
namespace {

using ByOwner = std::map<std::int32_t, std::int64_t>;

class Cutter {
 public:
  explicit Cutter(const Windows& windows) : windows_(windows) {}

  void add(BoxOp op) {
    const std::int64_t total = num_elements(op.extent);
    const std::int64_t most = most_elements(op, total);
    if (most == total) return place(std::move(op));
    std::vector<BoxOp> parts;
    for (std::int64_t at = 0; at < total; at += most) {
      append_part(op, {at, std::min(at + most, total)}, parts);
    }
    for (BoxOp& part : parts) place(std::move(part));
  }

  std::vector<Pass> take() { return std::move(passes_); }

 private:
  /// Calls `visit(operand, where it is hidden, its dtype, whether it is read)`.
  template <class Visit>
  void for_each_hidden(BoxOp& op, Visit visit) const {
    for (const bool read : {true, false}) {
      for (Operand& operand : read ? op.sources : op.destinations) {
        const auto found = windows_.hidden.find(operand.address.base);
        if (found == windows_.hidden.end()) continue;
        visit(operand, found->second, read ? op.from : op.to, read);
      }
    }
  }

  static std::int64_t room_for(std::int64_t elements, DType dtype) {
    return round_up(elements * size_of(dtype), kStagingAlignment);
  }

  bool fits(BoxOp& op, std::int64_t elements, ByOwner used) const {
    bool all = true;
    for_each_hidden(op, [&](const Operand&, Windows::Hidden hidden, DType dtype, bool) {
      used[hidden.owner] += room_for(elements, dtype);
      all = all && used[hidden.owner] <= windows_.by_owner.at(hidden.owner).bytes;
    });
    return all;
  }

  std::int64_t most_elements(BoxOp& op, std::int64_t total) const {
    std::int64_t elements = total;
    for (; !fits(op, elements, {}); elements = ceil_div(elements, 2)) {
      if (elements == 1) fail<Error>("a window is too small for one element of each operand");
    }
    return elements;
  }

  void place(BoxOp op) {
    const std::int64_t elements = num_elements(op.extent);
    if (passes_.empty() || !fits(op, elements, used_)) {
      passes_.emplace_back();
      used_.clear();
    }
    Pass& pass = passes_.back();
    for_each_hidden(op, [&](Operand& operand, Windows::Hidden hidden, DType dtype, bool read) {
      const Operand home{{hidden.base, operand.address.offset}, operand.strides};
      operand = dense_operand({0, used_[hidden.owner]}, op.extent, dtype);
      used_[hidden.owner] += room_for(elements, dtype);
      Duty& duty = pass.duties[hidden.owner];
      (read ? duty.before : duty.after)
          .push_back({op.extent, {read ? home : operand}, {read ? operand : home}, dtype, dtype});
      operand.address.base = windows_.by_owner.at(hidden.owner).base;
    });
    pass.ops.push_back(std::move(op));
  }

  const Windows& windows_;
  std::vector<Pass> passes_;
  ByOwner used_;  // Of each window, in the last pass.
};

}  // namespace

std::vector<Pass> cut_into_passes(std::vector<BoxOp> ops, const Windows& windows) {
  std::vector<Pass> passes;
  if (ops.empty()) return passes;
  if (windows.hidden.empty()) {
    passes.push_back({std::move(ops), {}});
    return passes;
  }
  Cutter cutter(windows);
  for (BoxOp& op : ops) cutter.add(std::move(op));
  return cutter.take();
}

}  // namespace shardmesh
