#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "shardmesh/checkpoint/copies.h"
#include "shardmesh/checkpoint/staging.h"
#include "shardmesh/checkpoint/writer.h"

namespace shardmesh::checkpoint {

/// Gets the bytes of components into host memory, after the work on the caller's streams.
class Source {
 public:
  /// Some bytes of the dense form of a `portion` of a component.
  struct Want {
    std::size_t tensor;
    std::int64_t position;
    Portion portion;
    Range bytes;
  };

  Source(std::string_view operation, std::vector<DTensor> tensors, const Streams& streams);

  /// Returns where they are: in the component, if it is dense and on the host, and else at `place`
  /// in a buffer of `buffer_bytes`.
  const char* fetch(const Want& want, std::int64_t place, std::int64_t buffer_bytes);
  /// Call after a batch's fetches. They then last as a `Fetch` must have them.
  Arrival end_batch();
  /// Copies them to `to`, which is pinned if there is a `gpu`. They are there after `wait`.
  void copy(const Want& want, char* to);
  /// Lets `wait` ignore later work on the streams.
  void seal() { staging_[turn_].seal(); }
  void wait();
  /// Waits for the work that was on the streams at the start, too.
  void await_streams() const { queues_.await_mark(*session_); }

  /// One that holds some component.
  std::optional<int> gpu() const;

 private:
  std::pair<Tensor, std::vector<BoxOp>> plan(const Want& want) const;

  std::shared_ptr<const Session> session_ = Session::current();
  std::string operation_;
  std::vector<DTensor> tensors_;
  Queues queues_;
  std::array<Staging, 2> staging_;
  std::size_t turn_ = 0;
  char* buffer_ = nullptr;
};

}  // namespace shardmesh::checkpoint
