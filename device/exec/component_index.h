#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "shardmesh/collectives/session.h"
#include "shardmesh/device/dtensor.h"
#include "shardmesh/plan/schedule.h"

namespace shardmesh {

/// This process's components in a batch, with their bases, which count from 1.
class ComponentIndex {
 public:
  /// Which component of the batch one is. It means the same in every process.
  struct Key {
    std::int64_t tensor;  ///< Counts each request's sources, and then its destinations.
    std::int64_t position;

    auto operator<=>(const Key&) const = default;
  };
  struct Entry {
    Key key;
    std::int32_t base;
    std::int32_t unit;  ///< Of its rank.
    const TensorForm* form;
    DType dtype;
  };

  /// Takes the next tensor. Checks that each component is where the placement has it.
  void add(std::string_view operation, const Session& session,
           const std::shared_ptr<const DTensorForm>& form, const Placement& placement);
  std::int64_t num_tensors() const { return std::ssize(forms_); }
  /// Takes the numbers of the tensors that the plan's next move joins.
  void add_move(std::int64_t from, std::int64_t to) { moves_.push_back({from, to}); }

  /// By key.
  const std::vector<Entry>& entries() const { return entries_; }
  /// With the scratch's.
  std::size_t num_bases() const { return entries_.size() + 1; }
  Key key(std::size_t move, SideIndex side, std::int64_t position) const {
    return {moves_[move][side], position};
  }
  ComponentView operator()(std::size_t move, SideIndex side, std::int64_t position) const;

 private:
  std::vector<std::shared_ptr<const DTensorForm>> forms_;
  std::vector<std::array<std::int64_t, 2>> moves_;
  std::vector<Entry> entries_;
  std::vector<std::size_t> starts_;
};

}  // namespace shardmesh
