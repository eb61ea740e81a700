#pragma once

#include <cstdint>
#include <memory>

#include "shardmesh/plan/schedule.h"

namespace shardmesh {

/// Makes one rank's rounds of a plan that is no native collective, one at a time. All its arguments
/// must outlive it.
class Lowering {
 public:
  Lowering(const Plan& plan, const Rank& rank, const ComponentViews& views, const Reach& reach);
  Lowering(const Lowering&) = delete;
  Lowering& operator=(const Lowering&) = delete;
  ~Lowering();

  /// Its staging memory starts at offset 0, whatever its lane.
  Round round(std::int64_t number);
  /// The most that the rounds so far stage.
  std::int64_t scratch_bytes() const { return scratch_bytes_; }

 private:
  class RoundBuilder;

  const Plan& plan_;
  std::unique_ptr<RoundBuilder> builder_;
  std::int64_t scratch_bytes_ = 0;
};

}  // namespace shardmesh
