#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/state.h"

namespace shardmesh::checkpoint {

/// Puts a checkpoint's plain values into a State, and finds the places of its tensors.
///
/// A part of the state that has no tensor is replaced by what is stored under its name. If it is a
/// dict, its own keys are looked up one by one, and it gains the other stored ones.
class Filler {
 public:
  /// This process is `rank` of `num_ranks`. The catalog must outlive it.
  Filler(const Catalog& catalog, std::int32_t rank, std::int32_t num_ranks);

  /// Throws CheckpointError for a value that cannot be read.
  void fill(State& root);

  /// The Views and Layouts in the state.
  const std::map<std::string, State*>& tensors() const { return tensors_; }
  /// The values that it was left without. Each has the reason, unless the name is just not there.
  const std::map<std::string, std::string>& missing() const { return missing_; }
  /// The stored values that the state had no place for.
  std::vector<std::string> unexpected() const;

 private:
  /// A stored value, and the steps to it from the container that is being put together.
  struct Descendant {
    const StoredValue* value;
    Path path;
  };
  /// The descendants behind one step, which their paths no longer have.
  struct Child {
    Step step;
    std::vector<Descendant> descendants;
  };

  void fill(State& node, const std::string& name);
  void fill_items(State& branch, const std::string& prefix);
  void add_other_keys(State::Dict& dict, const std::string& name);
  bool is_readable(const StoredValue& value, std::string* reason) const;
  State take(const StoredValue& value);
  std::vector<Descendant> unused_under(const std::string& name) const;
  static std::vector<Child> children_of(std::vector<Descendant> descendants);
  State assemble(std::vector<Descendant> descendants);

  const Catalog& catalog_;
  std::int32_t rank_;
  std::int32_t num_ranks_;
  std::map<std::string_view, const StoredValue*> unused_;
  std::map<std::string, State*> tensors_;
  std::map<std::string, std::string> missing_;
};

}  // namespace shardmesh::checkpoint
