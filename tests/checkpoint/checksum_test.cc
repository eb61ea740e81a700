#include "shardmesh/checkpoint/checksum.h"

#include <gtest/gtest.h>

#include <string>

#include "shardmesh/core/hash.h"

namespace shardmesh::checkpoint {
namespace {

TEST(ChecksumTest, GivesThePublishedValues) {
  for (const auto crc : {crc32c, portable_crc32c}) {
    EXPECT_EQ(crc(""), 0U);
    EXPECT_EQ(crc("123456789"), 0xe3069283U);
    EXPECT_EQ(crc(std::string(32, '\0')), 0x8a9136aaU);
    EXPECT_EQ(crc(std::string(32, '\xff')), 0x62a8ab43U);
  }
}

TEST(ChecksumTest, TheInstructionAgreesWithTheTableAtAnyLengthAndAlignment) {
  Hasher random;
  std::string bytes(300'000, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random.add(0).value());
  for (const std::size_t length : {1, 7, 8, 9, 49'151, 49'152, 49'153, 98'304, 262'144}) {
    for (const std::size_t start : {0, 1, 5}) {
      const std::string_view part = std::string_view(bytes).substr(start, length);
      EXPECT_EQ(crc32c(part), portable_crc32c(part)) << length << " bytes from " << start;
    }
  }
}

}  // namespace
}  // namespace shardmesh::checkpoint
