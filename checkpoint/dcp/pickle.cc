#include "shardmesh/checkpoint/dcp/pickle.h"

#include <algorithm>
#include <cstring>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/limits.h"

namespace shardmesh::checkpoint::dcp {

/// Python's `pickletools` describes the opcodes.
class Pickle::Machine {
 public:
  explicit Machine(Pickle& pickle) : pickle_(pickle), input_(pickle.bytes_) {}

  Id run() {
    if (!input_.starts_with('\x80')) fail("it is not a pickle of protocol 2 or later");
    for (;;) {
      const auto opcode = static_cast<unsigned char>(take(1)[0]);
      if (opcode == '.') return pop();
      if (!push_atom(opcode) && !combine(opcode) && !keep_books(opcode))
        fail("its pickle has opcode {:#04x} at byte {}, which is not read", opcode, at_ - 1);
    }
  }

 private:
  // NOLINTBEGIN(readability-braces-around-statements): one opcode to a line.
  // clang-format off
  bool push_atom(unsigned char opcode) {
    switch (opcode) {
      case 'N': push(Kind::kNone, 0); break;
      case 0x88: push(Kind::kBool, 1); break;
      case 0x89: push(Kind::kBool, 0); break;
      case 'K': push(Kind::kInteger, number(1)); break;
      case 'M': push(Kind::kInteger, number(2)); break;
      case 'J': push_integer(4); break;
      case 0x8a: push_integer(number(1)); break;
      case 0x8b: push_integer(number(4)); break;
      case 'G': push(Kind::kFloat, static_cast<std::int64_t>(__builtin_bswap64(number(8)))); break;
      case 0x8c: push_bytes(Kind::kText, number(1)); break;
      case 'X': push_bytes(Kind::kText, number(4)); break;
      case 0x8d: push_bytes(Kind::kText, number(8)); break;
      case 'C': push_bytes(Kind::kBytes, number(1)); break;
      case 'B': push_bytes(Kind::kBytes, number(4)); break;
      case 0x8e: push_bytes(Kind::kBytes, number(8)); break;
      default: return false;
    }
    return true;
  }

  bool combine(unsigned char opcode) {
    switch (opcode) {
      case ']': push_list(Kind::kList, {}); break;
      case ')': push_list(Kind::kTuple, {}); break;
      case '}': push_list(Kind::kDict, {}); break;
      case 0x8f: push_list(Kind::kSet, {}); break;
      case 0x85: case 0x86: case 0x87: push_list(Kind::kTuple, pop(opcode - 0x84)); break;
      case 't': push_list(Kind::kTuple, pop_to_mark()); break;
      case 0x91: push_list(Kind::kSet, pop_to_mark()); break;
      case 'a': extend(Kind::kList, pop(1)); break;
      case 'e': extend(Kind::kList, pop_to_mark()); break;
      case 's': extend(Kind::kDict, pop(2)); break;
      case 'u': extend(Kind::kDict, pop_to_mark()); break;
      case 0x90: extend(Kind::kSet, pop_to_mark()); break;
      case 'c': push_line(); push_line(); [[fallthrough]];
      case 0x93: push_list(Kind::kName, pop(2)); break;
      case 0x92: pop(); [[fallthrough]];  // Its keyword arguments.
      case 'R': case 0x81: push(Kind::kNone, 0); push_list(Kind::kCall, pop(3)); break;
      case 'b': set_state(pop()); break;
      case 'Q': push_list(Kind::kPersistent, pop(1)); break;
      default: return false;
    }
    return true;
  }

  bool keep_books(unsigned char opcode) {
    switch (opcode) {
      case 0x80: take(1); break;  // The protocol.
      case 0x95: take(8); break;  // The length of a frame.
      case '(': marks_.push_back(stack_.size()); break;
      case '0': pop(); break;
      case '1': pop_to_mark(); break;
      case 0x94: memo_.push_back(top()); break;
      case 'q': remember(number(1)); break;
      case 'r': remember(number(4)); break;
      case 'h': recall(number(1)); break;
      case 'j': recall(number(4)); break;
      default: return false;
    }
    return true;
  }
  // clang-format on
  // NOLINTEND(readability-braces-around-statements)

  [[noreturn]] void refuse() const { fail("its pickle is damaged before byte {}", at_); }

  std::string_view take(std::uint64_t bytes) {
    if (bytes > input_.size() - at_) fail("its pickle is truncated");
    return input_.substr(std::exchange(at_, at_ + bytes), bytes);
  }
  std::int64_t number(std::size_t bytes) {
    std::int64_t value = 0;
    std::memcpy(&value, take(bytes).data(), bytes);
    return value;
  }

  void push(Kind kind, std::int64_t value, std::uint32_t size = 0) {
    stack_.push_back(pickle_.nodes_.size());
    pickle_.nodes_.push_back({kind, size, value});
  }
  void push_bytes(Kind kind, std::uint64_t size) {
    push(kind, take(size).data() - input_.data(), size);
  }
  void push_line() {
    push_bytes(Kind::kText, input_.substr(at_).find('\n'));
    take(1);
  }
  void push_integer(std::size_t bytes) {
    if (bytes > sizeof(std::int64_t)) return push_bytes(Kind::kBigInteger, bytes);
    const std::size_t unused = bytes == 0 ? 0 : 64 - 8 * bytes;  // The sign fills them.
    push(Kind::kInteger,
         static_cast<std::int64_t>(static_cast<std::uint64_t>(number(bytes)) << unused) >> unused);
  }
  void push_list(Kind kind, std::vector<Id> items) {
    push(kind, std::ssize(pickle_.lists_));
    pickle_.lists_.push_back(std::move(items));
  }

  Id top() const {
    if (stack_.size() <= (marks_.empty() ? 0 : marks_.back())) refuse();
    return stack_.back();
  }
  Id pop() {
    const Id id = top();
    stack_.pop_back();
    return id;
  }
  std::vector<Id> pop(std::size_t count) {
    std::vector<Id> items(count);
    while (count > 0) items[--count] = pop();
    return items;
  }
  std::vector<Id> pop_to_mark() {
    if (marks_.empty()) refuse();
    std::vector<Id> items = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  void extend(Kind kind, const std::vector<Id>& items) {
    const Node& target = pickle_.nodes_[top()];
    if (target.kind != kind && target.kind != Kind::kCall) refuse();
    if (kind == Kind::kDict && items.size() % 2 != 0) refuse();
    std::vector<Id>& list = pickle_.lists_[target.value];
    list.insert(list.end(), items.begin(), items.end());
  }
  void set_state(Id state) {
    const Node& target = pickle_.nodes_[top()];
    if (target.kind != Kind::kCall) refuse();
    pickle_.lists_[target.value][2] = state;
  }
  /// Python numbers them in order.
  void remember(std::size_t place) {
    if (place > memo_.size()) refuse();
    (place < memo_.size() ? memo_[place] : memo_.emplace_back()) = top();
  }
  void recall(std::size_t place) {
    if (place >= memo_.size()) refuse();
    stack_.push_back(memo_[place]);
  }

  Pickle& pickle_;
  std::string_view input_;
  std::size_t at_ = 0;
  std::vector<Id> stack_;
  std::vector<std::size_t> marks_;
  std::vector<Id> memo_;
};

Pickle::Pickle(std::string bytes) : bytes_(std::move(bytes)) {
  if (std::ssize(bytes_) > limits::kIndexBytes) fail("its pickle is too long");
  root_ = Machine(*this).run();
}

Pickled Pickle::root() const { return {this, root_}; }

void Pickled::need(Kind kind, std::string_view noun) const {
  if (this->kind() != kind) fail("its pickle has something else where {} should be", noun);
}

std::string_view Pickled::bytes() const {
  return std::string_view(pickle_->bytes_).substr(node().value, node().size);
}

std::int64_t Pickled::count() const {
  need(Kind::kInteger, "an integer");
  if (node().value < 0) fail("its pickle has {} where a size or an offset should be", node().value);
  return node().value;
}

std::string_view Pickled::text() const {
  need(Kind::kText, "text");
  return bytes();
}

Dims Pickled::counts() const {
  const Pickled tuple = kind() == Kind::kCall ? arguments()[0] : *this;
  if (tuple.size() > limits::kTensorRank) fail("its pickle has a shape of rank {}", tuple.size());
  Dims counts;
  for (std::size_t d = 0; d < tuple.size(); ++d) counts.push_back(tuple[d].count());
  return counts;
}

const std::vector<Pickle::Id>& Pickled::sequence() const {
  if (kind() != Kind::kList) need(Kind::kTuple, "a list or a tuple");
  return list();
}

Pickled Pickled::operator[](std::size_t index) const {
  if (index >= size()) fail("its pickle has a list or a tuple that is too short");
  return at(index);
}

std::vector<std::pair<Pickled, Pickled>> Pickled::entries() const {
  need(Kind::kDict, "a dict");
  std::vector<std::pair<Pickled, Pickled>> entries;
  for (std::size_t i = 0; i < list().size(); i += 2) entries.emplace_back(at(i), at(i + 1));
  return entries;
}

std::string_view Pickled::name() const {
  const Pickled named = kind() == Kind::kCall ? at(0) : *this;
  named.need(Kind::kName, "a class");
  return named.at(1).text();
}

Pickled Pickled::arguments() const {
  if (kind() == Kind::kPersistent) return at(0);
  need(Kind::kCall, "an object");
  return at(1);
}

Pickled Pickled::state() const {
  need(Kind::kCall, "an object");
  return at(2);
}

std::optional<Pickled> Pickled::find(std::string_view attribute) const {
  constexpr std::size_t kMostAttributes = 32;
  const Pickled attributes = state();
  attributes.need(Kind::kDict, "an object's attributes");
  for (std::size_t i = 0; i < std::min(attributes.list().size(), 2 * kMostAttributes); i += 2) {
    if (attributes.at(i).text() == attribute && attributes.at(i + 1).kind() != Kind::kNone)
      return attributes.at(i + 1);
  }
  return std::nullopt;
}

Pickled Pickled::get(std::string_view attribute) const {
  const std::optional<Pickled> found = find(attribute);
  if (!found) fail("its pickle has an object with no '{}'", attribute);
  return *found;
}

}  // namespace shardmesh::checkpoint::dcp
