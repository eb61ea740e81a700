#pragma once

// Plans quantising and dequantising between any layouts. It moves nothing itself: it lists
// ordinary copies, for the engine to make, and tasks for the kernels to do in between.

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "shardmesh/plan/mosaic.h"
#include "shardmesh/quantize/plots.h"
#include "shardmesh/quantize/task.h"

namespace shardmesh::quantize {

/// A quantised tensor. Its planes are operands, by number.
struct Coded {
  Dims shape;
  QuantizedFormat format;
  std::size_t codes;
  std::size_t scales;
  std::size_t global_scale;  ///< Only if the format has one.
};

/// What one plain tensor has in common with a quantised one.
struct Share {
  std::size_t tensor;
  std::optional<Fill> fill;  ///< Stands in for the tensor, in its dtype.
  Regions regions;           ///< From the source's elements to the destination's.
};

/// All that a call writes to one quantised tensor, or reads from one, as plain values.
struct Job {
  Coded coded;
  bool quantizes;
  std::vector<Share> shares;
  std::size_t request = 0;  ///< For error messages.
};

/// An ordinary copy between two operands.
struct Shipment {
  std::size_t from;
  std::size_t to;
  std::optional<Fill> fill;
  std::optional<Regions> regions;  ///< None for all of two tensors of one shape.
};

/// A Port, without its memory. Its `data` is null, and its steps are those of the site.
struct PlannedPort {
  std::size_t tensor;
  Site site;
  Rect rect;
};

struct PlannedTask {
  Rank rank;
  Task task;
  std::optional<PlannedPort> values;
  std::optional<PlannedPort> table;
  std::vector<PlannedPort> codes;
  std::vector<PlannedPort> scales;
};

/// Its three steps follow one another. The next round reuses its staging memory.
struct Round {
  std::vector<Shipment> inbound;
  std::vector<PlannedTask> tasks;  ///< Of one process.
  std::vector<Shipment> outbound;
};

/// A one-dimensional tensor in scratch memory.
struct Staging {
  Operand operand;
  Dims offsets;  ///< By position: in bytes, in the scratch of the device's rank.
};

struct ConversionPlan {
  /// They are numbered on from the caller's operands.
  std::vector<Staging> stagings;
  std::vector<Round> rounds;
};

/// What `max_scratch` is divided by to give the shares of the stagings, the tables of magnitudes,
/// and the engine's own scratch, of which two blocks may be held at once.
inline constexpr std::int64_t kStagingShare = 2;
inline constexpr std::int64_t kTableShare = 4;
inline constexpr std::int64_t kEngineShare = 8;

struct ConversionInputs {
  std::string_view operation;
  std::span<const Operand> operands;
  std::span<const Job> jobs;
  std::size_t num_requests;
  std::int64_t max_scratch;
  std::int32_t process;  ///< Whose tasks to list. All else is the same in every process.
};

/// Throws InvalidArgument if a job writes part of a block, and TooLittleScratch.
ConversionPlan plan_conversion(const ConversionInputs& inputs);

}  // namespace shardmesh::quantize
