#pragma once

#include <cstdint>
#include <string_view>

namespace shardmesh {

/// A 64-bit hash that is the same in every process, so ranks can compare it.
class Hasher {
 public:
  template <class Integer>
  Hasher& add(Integer value) {
    // The SplitMix64 finaliser.
    std::uint64_t x = (state_ ^ static_cast<std::uint64_t>(value)) + 0x9e3779b97f4a7c15U;
    x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
    state_ = x ^ (x >> 31U);
    return *this;
  }

  template <class Container>
  Hasher& add_all(const Container& values) {
    add(values.size());
    for (const auto value : values) add(value);
    return *this;
  }

  Hasher& add_text(std::string_view text) {
    std::uint64_t fnv = 0xcbf29ce484222325U;
    for (const char c : text) fnv = (fnv ^ static_cast<unsigned char>(c)) * 0x100000001b3U;
    return add(text.size()).add(fnv);
  }

  std::uint64_t value() const { return state_; }

 private:
  std::uint64_t state_ = 0;
};

}  // namespace shardmesh
