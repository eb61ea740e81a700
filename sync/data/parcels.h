#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardmesh/runtime/backend.h"
#include "shardmesh/sync/catalogue/holdings.h"

namespace shardmesh::sync {

/// Copies from spans to others of the same sizes, in one launch. It casts where their dtypes
/// differ.
class Copies {
 public:
  void add(const Span& from, const Span& to);
  bool empty() const { return ops_.empty() && !program_; }

  /// The first run compiles them, for `memory`.
  void run(Memory memory, const QueuePtr& queue);

 private:
  std::vector<BoxOp> ops_;
  std::vector<void*> bases_;
  std::unique_ptr<Program> program_;
};

/// A span, and the dtype that it has in a parcel.
struct Item {
  Span span;
  DType packed;
};

/// Items one after another, dense, and cut into parcels of a limited size. The cuts depend only on
/// the items' sizes and packed dtypes, so two processes make the same.
class Parcels {
 public:
  enum class Way : std::uint8_t { kPack, kUnpack };

  Parcels(Memory memory, const std::vector<Item>& items, std::int64_t limit, Way way);

  std::size_t size() const { return parcels_.size(); }
  std::int64_t bytes(std::size_t parcel) const;
  /// Packs a parcel at `place`, which is in the items' memory, or unpacks it from there.
  void run(std::size_t parcel, char* place, const QueuePtr& queue) const;

  /// For each stretch of an item in a parcel that is in host memory.
  std::vector<std::uint32_t> checksums(std::size_t parcel, const char* place) const;
  std::size_t item_of(std::size_t parcel, std::size_t stretch) const;

 private:
  struct Stretch {
    std::size_t item;
    Range bytes;
  };
  struct Parcel {
    std::vector<Stretch> stretches;
    std::unique_ptr<Program> program;
  };

  char* anchor_ = nullptr;  // All items are addressed from here.
  std::vector<Parcel> parcels_;
};

}  // namespace shardmesh::sync
