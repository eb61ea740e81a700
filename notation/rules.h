#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shardmesh/layout/layout.h"

#pragma GCC visibility push(default)
namespace shardmesh {

struct Rule {
  /// For whole names: `*` is any text, `?` is any one character, and `{a,b}` is either text.
  std::string pattern;
  /// A layout; or text in any notation, "replicated", or "skip", which leaves the tensor out.
  std::variant<std::string, Layout> target;
  /// Whether the tensor may have more dimensions, which stay whole. In text it is "[x,...]".
  bool open = false;
};

/// Gives tensors their layouts by name; the first rule that matches decides. Immutable, cheap to
/// copy, and safe to share between threads.
class Rules {
 public:
  /// Text is read onto `mesh`, and may name no other axes. Throws InvalidArgument, also for a rule
  /// that an earlier one plainly hides.
  explicit Rules(const std::vector<Rule>& rules, const std::optional<Mesh>& mesh = {});
  /// Reads a JSON object from patterns to layouts, as people paste it: also with comments and
  /// trailing commas, or as Python prints a dict.
  static Rules parse(std::string_view pasted, const std::optional<Mesh>& mesh = {});

  /// The layout of each tensor that is not skipped. Throws InvalidArgument, naming `operation`, if
  /// no rule matches some names, or if a layout does not fit its tensor.
  std::map<std::string, Layout> apply(std::string_view operation,
                                      const std::map<std::string, Dims>& shapes) const;

  /// The names that no rule matches.
  std::vector<std::string> unmatched(const std::vector<std::string>& names) const;
  /// The patterns that decide none of the names.
  std::vector<std::string> unused(const std::vector<std::string>& names) const;
  /// Those that the rules' layouts are on.
  const std::vector<Mesh>& meshes() const;

 private:
  struct Data;
  std::shared_ptr<const Data> data_;
};

}  // namespace shardmesh
#pragma GCC visibility pop
