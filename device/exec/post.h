#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "shardmesh/device/exec/component_index.h"
#include "shardmesh/plan/passes.h"

/// What the processes of a crew tell each other in a call, as 64-bit words.
namespace shardmesh {

using Words = std::vector<std::int64_t>;

/// An owner's GPU components: where they are in this call, and how they lie.
class Post {
 public:
  /// The address of a component that cannot be exported. An empty one's is 0.
  static constexpr std::int64_t kHidden = -1;

  struct Component {
    ComponentIndex::Key key;
    std::int32_t base;  ///< As its owner numbers it.
    Dims strides;
  };

  Post() = default;
  /// With all addresses 0.
  explicit Post(std::span<const ComponentIndex::Entry* const> components);

  Words& words() { return words_; }
  std::span<std::int64_t> addresses() {
    return {words_.data() + kHeader, static_cast<std::size_t>(words_[kCount])};
  }
  std::int64_t& window_address() { return words_[kWindowAddress]; }
  std::int64_t& window_bytes() { return words_[kWindowBytes]; }
  std::vector<Component> components() const;
  /// Equal for two posts that the same program serves, whatever their addresses.
  std::uint64_t form();

 private:
  enum Field : std::uint8_t { kCount, kLayoutHash, kWindowAddress, kWindowBytes, kHeader };

  Words words_;  // The header, the addresses, and then the components.
};

Words encode(std::span<const Duty> duties);
std::vector<Duty> decode_duties(const Words& words);

}  // namespace shardmesh
