#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "shardmesh/collectives/session.h"
#include "shardmesh/device/exec/request.h"
#include "shardmesh/plan/schedule.h"

namespace shardmesh {

/// This process's components in a batch, with their bases, which count from 1.
class ComponentIndex {
 public:
  /// Which component of the batch one is. It means the same in every process.
  struct Key {
    std::int64_t list;  ///< Twice the tensor's number, plus its side.
    std::int64_t position;

    static Key of(std::size_t tensor, SideIndex side, std::int64_t position) {
      return {static_cast<std::int64_t>(2 * tensor + side), position};
    }
    auto operator<=>(const Key&) const = default;
  };
  struct Entry {
    Key key;
    std::int32_t base;
    std::int32_t unit;  ///< Of its rank.
    const TensorForm* form;
    DType dtype;
  };

  /// Takes each tensor's source and then its destination. Checks that each component is where the
  /// side's placement has it.
  void add(std::string_view operation, const Session& session,
           const std::shared_ptr<const DTensorForm>& form, const Side& side,
           const std::optional<Disguise>& disguise);

  /// By key.
  const std::vector<Entry>& entries() const { return entries_; }
  /// With the scratch's.
  std::size_t num_bases() const { return entries_.size() + 1; }
  ComponentView operator()(std::size_t tensor, SideIndex side, std::int64_t position) const;

 private:
  std::vector<std::shared_ptr<const DTensorForm>> forms_;  // By list.
  std::vector<Entry> entries_;
  std::vector<std::size_t> starts_;
};

}  // namespace shardmesh
