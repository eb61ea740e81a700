#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardmesh/checkpoint/state.h"

namespace shardmesh::checkpoint::dcp {

class Pickled;

/// A Python pickle of protocol 2 to 5, as a description. Nothing is imported or called: where
/// Python would call something, this keeps its name and arguments. Memory is in proportion to the
/// input. Errors are InvalidArgument.
class Pickle {
 public:
  enum class Kind : std::uint8_t {
    kNone,
    kBool,
    kInteger,
    kBigInteger,
    kFloat,
    kText,
    kBytes,
    kList,
    kTuple,
    kDict,
    kSet,
    kName,        ///< Of a class or a function.
    kCall,        ///< An object that one of those makes.
    kPersistent,  ///< A reference to something outside the pickle.
  };

  explicit Pickle(std::string bytes);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  Pickled root() const;

 private:
  friend class Pickled;
  class Machine;
  using Id = std::uint32_t;

  struct Node {
    Kind kind;
    std::uint32_t size;  // Of text or bytes.
    std::int64_t value;  // A number's bits, where the text is in `bytes_`, or a place in `lists_`.
  };

  std::string bytes_;
  std::vector<Node> nodes_;
  /// A dict's has keys and values in turn, and a name's its module and itself. A call's has the
  /// callee, the arguments, the state, and then the items that were added to the result.
  std::vector<std::vector<Id>> lists_;
  Id root_ = 0;
};

/// An object of a Pickle, which must outlive it. Asking for what it is not throws InvalidArgument.
class Pickled {
 public:
  using Kind = Pickle::Kind;

  Kind kind() const { return node().kind; }
  /// An integer from 0 up.
  std::int64_t count() const;
  std::string_view text() const;
  /// Of a tuple, or of a `torch.Size`.
  Dims counts() const;

  /// Of a list or a tuple.
  std::size_t size() const { return sequence().size(); }
  Pickled operator[](std::size_t index) const;
  /// Of a dict.
  std::vector<std::pair<Pickled, Pickled>> entries() const;

  /// Of a name or a call, without the module.
  std::string_view name() const;
  /// Of a call, or the identifier of a reference.
  Pickled arguments() const;
  Pickled state() const;
  /// An attribute of an object; nothing if it is absent or None.
  std::optional<Pickled> find(std::string_view attribute) const;
  Pickled get(std::string_view attribute) const;

  /// For what a State can hold. The error for anything else names its class.
  State to_state() const;

 private:
  friend class Pickle;
  class Converter;

  Pickled(const Pickle* pickle, Pickle::Id id) : pickle_(pickle), id_(id) {}

  const Pickle::Node& node() const { return pickle_->nodes_[id_]; }
  const std::vector<Pickle::Id>& list() const { return pickle_->lists_[node().value]; }
  const std::vector<Pickle::Id>& sequence() const;
  Pickled at(std::size_t place) const { return {pickle_, list()[place]}; }
  std::string_view bytes() const;
  void need(Kind kind, std::string_view noun) const;

  const Pickle* pickle_;
  Pickle::Id id_;
};

}  // namespace shardmesh::checkpoint::dcp
