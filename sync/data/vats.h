#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardmesh/device/transfer.h"
#include "shardmesh/sync/catalogue/reading.h"
#include "shardmesh/sync/data/porter.h"

namespace shardmesh::sync {

/// A part that a subscriber wants, under the name that is published.
struct NamedPart {
  const std::string* name;
  const Part* part;
};

/// A box that the subscriber can address where it lies, and its place in a vat.
struct Inflow {
  std::uint32_t round;
  Span from;
  DType published;
  Span to;
};

/// Fills quantised tensors. A *vat* holds the values of all the blocks whose scales one component
/// has, so the component is quantised alone, and gets the same bits as in any other layout. A round
/// fills as many vats as the staging memory holds, and then quantises them.
class Vats {
 public:
  /// Appends the wants that fill them, in rounds from 1 on. Throws InvalidArgument if the parts
  /// leave some of a quantised tensor out.
  Vats(std::span<const NamedPart> parts, const Catalogue& published, std::int64_t max_scratch,
       std::vector<Want>& wants);
  Vats(const Vats&) = delete;
  Vats& operator=(const Vats&) = delete;
  ~Vats();

  std::uint32_t num_rounds() const { return static_cast<std::uint32_t>(rounds_.size()); }
  /// `porter_of` gives each memory's.
  void quantize(std::uint32_t round, const std::function<Porter&(Memory)>& porter_of);

  /// Prepares to quantise all rounds straight from where the values lie, with no staging. Returns
  /// false if that would give other bits, or needs staging all the same.
  bool plan_bypass(std::span<const Inflow> inflows);
  void bypass(const std::function<Porter&(Memory)>& porter_of);

 private:
  struct Vat;
  /// In one memory.
  struct Round {
    Memory memory;
    std::vector<View> values;
    std::vector<View> quantized;
    std::optional<Transfer> transfer;
    Copies to_planes;
  };

  void add(const Vat& vat, const Tensor& staging, std::vector<Want>& wants);

  Device device_;
  std::vector<Round> rounds_;
  std::optional<Transfer> bypass_;
};

}  // namespace shardmesh::sync
