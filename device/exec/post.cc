#include "shardmesh/device/exec/post.h"

#include "shardmesh/core/hash.h"

namespace shardmesh {
namespace {

void append(Words& words, const Dims& dims) {
  words.push_back(std::ssize(dims));
  words.insert(words.end(), dims.begin(), dims.end());
}

class Reader {
 public:
  Reader(const Words& words, std::size_t at) : words_(words), at_(at) {}

  bool done() const { return at_ == words_.size(); }
  std::int64_t word() { return words_.at(at_++); }
  std::int32_t small() { return static_cast<std::int32_t>(word()); }
  Dims dims() {
    Dims values(word());
    for (std::int64_t& value : values) value = word();
    return values;
  }

 private:
  const Words& words_;
  std::size_t at_;
};

}  // namespace

Post::Post(std::span<const ComponentIndex::Entry* const> components)
    : words_(kHeader + components.size()) {
  words_[kCount] = std::ssize(components);
  for (const ComponentIndex::Entry* entry : components) {
    words_.insert(words_.end(), {entry->key.tensor, entry->key.position, entry->base});
    append(words_, entry->form->strides);
  }
  words_[kLayoutHash] = static_cast<std::int64_t>(Hasher().add_all(words_).value());
}

std::vector<Post::Component> Post::components() const {
  std::vector<Component> all;
  for (Reader in(words_, kHeader + words_[kCount]); !in.done();) {
    all.push_back({{in.word(), in.word()}, in.small(), in.dims()});
  }
  return all;
}

std::uint64_t Post::form() {
  Hasher hasher;
  hasher.add(words_[kLayoutHash]).add(window_bytes());
  for (const std::int64_t address : addresses()) {
    hasher.add(address == kHidden ? kHidden : address % static_cast<std::int64_t>(kVectorBytes));
  }
  return hasher.value();
}

// A duty's ops are plain copies.
Words encode(std::span<const Duty> duties) {
  Words words;
  for (const Duty& duty : duties) {
    for (const std::vector<BoxOp>* ops : {&duty.before, &duty.after}) {
      words.push_back(std::ssize(*ops));
      for (const BoxOp& op : *ops) {
        words.push_back(static_cast<std::int64_t>(op.to));
        append(words, op.extent);
        for (const Operand* operand : {op.sources.data(), op.destinations.data()}) {
          words.insert(words.end(), {operand->address.base, operand->address.offset});
          append(words, operand->strides);
        }
      }
    }
  }
  return words;
}

std::vector<Duty> decode_duties(const Words& words) {
  std::vector<Duty> duties;
  for (Reader in(words, 0); !in.done();) {
    Duty& duty = duties.emplace_back();
    for (std::vector<BoxOp>* ops : {&duty.before, &duty.after}) {
      ops->resize(in.word());
      for (BoxOp& op : *ops) {
        op.from = op.to = static_cast<DType>(in.word());
        op.extent = in.dims();
        op.sources.push_back({{in.small(), in.word()}, in.dims()});
        op.destinations.push_back({{in.small(), in.word()}, in.dims()});
      }
    }
  }
  return duties;
}

}  // namespace shardmesh
