#include "shardmesh/checkpoint/checksum.h"

#include <array>
#include <bit>
#include <cstring>

namespace shardmesh::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

// A CRC is a polynomial modulo the generator, with the coefficient of x^0 in the top bit.
constexpr std::uint32_t kOne = 0x80000000;

constexpr std::uint32_t times_x(std::uint32_t p) {
  constexpr std::uint32_t kGenerator = 0x82f63b78;
  return (p >> 1U) ^ ((p & 1U) * kGenerator);
}

constexpr std::array<std::uint32_t, 256> kTable = [] {
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) table[byte] = times_x(table[byte]);
  }
  return table;
}();

std::uint32_t add_bytes(std::uint32_t crc, std::string_view bytes) {
  for (const char c : bytes)
    crc = kTable[(crc ^ static_cast<unsigned char>(c)) & 0xffU] ^ crc >> 8U;
  return crc;
}

#if defined(__x86_64__) || defined(__aarch64__)

// Assembly, so that no compiler flag has to allow the instruction in the rest of the file.
#ifdef __x86_64__
bool has_instruction() { return __builtin_cpu_supports("sse4.2"); }

void add_word(std::uint64_t& crc, std::uint64_t word) {
  asm("crc32q %1, %0" : "+r"(crc) : "r"(word));
}
#else
bool has_instruction() { return true; }  // Required since ARMv8.1, and on every server before it.

void add_word(std::uint64_t& crc, std::uint64_t word) {
  asm(".arch_extension crc\n\tcrc32cx %w0, %w0, %1" : "+r"(crc) : "r"(word));
}
#endif

constexpr std::uint32_t multiply(std::uint32_t a, std::uint32_t b) {
  std::uint32_t product = 0;
  for (; a != 0; a <<= 1U, b = times_x(b)) product ^= (a >> 31U) * b;
  return product;
}

// The instruction takes three cycles and can start one in each, so three lanes run side by side.
constexpr std::size_t kLane = 16384;
/// Multiplying a CRC by it appends a lane of zeros.
constexpr std::uint32_t kPastLane = [] {
  std::uint32_t power = times_x(kOne);
  for (std::size_t bits = 1; bits < 8 * kLane; bits *= 2) power = multiply(power, power);
  return power;
}();

std::uint32_t add_fast(std::uint64_t crc, std::string_view bytes) {
  const auto word = [&](std::size_t at) {
    std::uint64_t value = 0;
    std::memcpy(&value, bytes.data() + at, sizeof(value));
    return value;
  };
  for (; bytes.size() >= 3 * kLane; bytes.remove_prefix(3 * kLane)) {
    std::uint64_t second = 0;
    std::uint64_t third = 0;
    for (std::size_t at = 0; at < kLane; at += 8) {
      add_word(crc, word(at));
      add_word(second, word(kLane + at));
      add_word(third, word(2 * kLane + at));
    }
    crc = multiply(multiply(crc, kPastLane) ^ second, kPastLane) ^ third;
  }
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) add_word(crc, word(0));
  return add_bytes(crc, bytes);
}

#else
bool has_instruction() { return false; }
constexpr auto add_fast = add_bytes;
#endif

}  // namespace

std::uint32_t crc32c(std::string_view bytes) {
  return has_instruction() ? ~add_fast(~0U, bytes) : portable_crc32c(bytes);
}

std::uint32_t portable_crc32c(std::string_view bytes) { return ~add_bytes(~0U, bytes); }

}  // namespace shardmesh::checkpoint
