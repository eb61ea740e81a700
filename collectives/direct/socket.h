#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace shardmesh::direct {

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

/// Throws CommunicationError with the text of `errno`.
[[noreturn]] void fail_system(std::string_view call);

/// A Unix socket that keeps messages whole and never blocks. Its name is abstract, so it leaves no
/// file behind. Both ends refuse a process of another user.
class Socket {
 public:
  enum class Result : std::uint8_t { kDone, kLater, kClosed };

  Socket() = default;
  static Socket listen(const std::string& name);
  /// Sets `connection` if it is done.
  static Result connect(const std::string& name, Socket& connection);
  /// Empty if nobody is waiting.
  Socket accept() const;

  explicit operator bool() const { return static_cast<bool>(descriptor_); }

  /// With a copy of `descriptor`, unless that is negative.
  Result send(std::string_view message, int descriptor = -1) const;
  Result receive(std::string& message, Descriptor& descriptor) const;
  /// Ends the connection even if a forked child has a copy of it.
  void hang_up();

 private:
  /// Empty if the peer is another user's.
  static Socket admit(Descriptor connection);

  Descriptor descriptor_;
};

/// For messages that are plain structs.
template <class T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(T)};
}

}  // namespace shardmesh::direct
