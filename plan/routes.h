#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "shardmesh/plan/cells.h"

namespace shardmesh {

/// Where a task reads or writes: a local component, or a message.
struct Port {
  static constexpr std::int32_t kMessage = -1;

  std::int32_t position;  ///< In the source mesh when read, the destination mesh when written.
  Rank peer;              ///< Only for a message.

  bool is_message() const { return position == kMessage; }
};

/// Reads part of a box and writes it to every sink. Several sources are reduced in order; with
/// none, the sinks get the move's fill, or else the identity of the destination's pending
/// reduction.
struct Task {
  Range part;  ///< Elements of the box, in row-major order.
  std::uint32_t box;
  std::uint32_t first_port;
  std::int32_t num_sources;
  std::int32_t num_sinks : 27;
  /// It reads the messages of exchange `stage - 1` and writes those of exchange `stage`.
  std::int32_t stage : 4;
  bool fills : 1 = false;
};

/// A round has at most this many stages: send operands, reduce, enter a host, fan out inside it.
inline constexpr int kMaxStages = 4;

/// One rank's share of one Move, whatever the components' strides and addresses. Two ranks list
/// the messages between them in the same order.
class Routes {
 public:
  Routes(const Move& move, const Rank& rank);

  const std::vector<Task>& tasks() const { return tasks_; }
  Box box(const Task& task) const;
  std::span<const Port> sources(const Task& task) const {
    return std::span(ports_).subspan(task.first_port, task.num_sources);
  }
  std::span<const Port> sinks(const Task& task) const {
    return std::span(ports_).subspan(task.first_port + task.num_sources, task.num_sinks);
  }
  /// If true, no two tasks exchange messages with the same peer in the same direction.
  bool has_one_piece_per_peer() const { return one_piece_per_peer_; }
  /// With one piece for each peer: how many it sends, or else receives.
  std::size_t num_messages(bool sent) const { return num_messages_[sent ? kTo : kFrom]; }
  /// The dtype of the messages of an exchange.
  DType message_dtype(int exchange) const { return exchange == 0 ? first_dtype_ : later_dtype_; }

 private:
  class Builder;

  std::array<std::size_t, 2> ranks_;
  bool plain_ = true;
  DType first_dtype_;
  DType later_dtype_;
  bool one_piece_per_peer_ = false;
  std::array<std::size_t, 2> num_messages_{};
  std::vector<Task> tasks_;
  // A plain box is its extent and its origin. Any other is its number of axes, and then its fields.
  Dims boxes_;
  std::vector<Port> ports_;
};

inline Box Routes::box(const Task& task) const {
  const std::int64_t* next = boxes_.data() + task.box;
  const auto take = [&](std::size_t count) {
    return std::span(std::exchange(next, next + count), count);
  };
  const std::size_t axes = plain_ ? ranks_[kFrom] : *next++;
  const auto extent = take(axes);
  const auto origin = take(ranks_[kFrom]);
  if (plain_) return {extent, {origin, origin}};
  return {extent, {origin, take(ranks_[kTo])}, take(axes * (ranks_[kFrom] + ranks_[kTo]))};
}

}  // namespace shardmesh
