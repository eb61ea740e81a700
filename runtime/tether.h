#pragma once

#include <cstdint>
#include <memory>

#pragma GCC visibility push(default)
namespace shardmesh {

/// Watches the fields in which an owner keeps the address and the size of memory that it may free
/// or move while that is borrowed, as PyTorch's storage may. Checking it takes two loads.
class Tether {
 public:
  /// One that always holds.
  Tether() = default;
  /// Notes their present values. `keeper` keeps the fields themselves alive. `bytes` may be null.
  Tether(const void* const* address, const std::int64_t* bytes, std::shared_ptr<const void> keeper)
      : address_(address),
        bytes_(bytes),
        first_address_(*address),
        first_bytes_(bytes != nullptr ? *bytes : 0),
        keeper_(std::move(keeper)) {}

  explicit operator bool() const { return address_ != nullptr; }
  /// Whether all the memory is still, or again, where it was.
  bool holds() const {
    return address_ == nullptr ||
           (*address_ == first_address_ && (bytes_ == nullptr || *bytes_ >= first_bytes_));
  }

 private:
  const void* const* address_ = nullptr;
  const std::int64_t* bytes_ = nullptr;
  const void* first_address_ = nullptr;
  std::int64_t first_bytes_ = 0;
  std::shared_ptr<const void> keeper_;
};

}  // namespace shardmesh
#pragma GCC visibility pop
