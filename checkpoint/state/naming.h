#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "shardmesh/checkpoint/catalog.h"
#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/notation/pattern.h"

namespace shardmesh::checkpoint {

/// The options `select` and `rename`. Its errors are InvalidArgument.
class Naming {
 public:
  Naming(std::string_view operation, const CheckpointOptions& options);

  bool changes_nothing() const { return select_.empty() && rules_.empty(); }
  /// Drops and renames the catalog's tensors and values. Scales go with their codes.
  void apply(Catalog& catalog) const;
  /// Whether `select` drops every stored name that could become this one.
  bool leaves_out(const std::string& name) const;

 private:
  /// The texts around the stars of a pattern, and of its replacement.
  struct Rule {
    std::vector<std::string> from;
    std::vector<std::string> to;
  };

  bool is_selected(const std::string& stored) const;
  std::optional<std::string> renamed(const std::string& stored) const;

  std::string operation_;
  std::vector<Pattern> select_;
  std::vector<Rule> rules_;
  // So that a rule for each of many names costs no search.
  std::unordered_map<std::string, std::size_t> literal_rules_;
  std::vector<std::size_t> starred_rules_;
};

/// Opens a checkpoint under the options' names. The `values` of a saved folder are read if
/// `with_values`, or if the options need their names.
Catalog open_as_named(const std::string& path, const Naming& naming, bool with_values);

}  // namespace shardmesh::checkpoint
