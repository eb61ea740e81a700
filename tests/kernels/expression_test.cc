#include "shardmesh/kernels/package/expression.h"

#include <gtest/gtest.h>

#include "shardmesh/tests/support/support.h"

namespace shardmesh::kernels {
namespace {

std::int64_t value_of(std::string_view text) {
  const Symbols symbols = {{"h", {Symbol::kDimension, 0}},
                           {"T", {Symbol::kType, 3, {"float16", "float32"}}},
                           {"x", {Symbol::kTensor, 0}}};
  return Expression("test", text, symbols)(Scope{{5, 20, 15, 1, 4}, {{2, 1, 5}}});
}

TEST(ExpressionTest, OperatorsBindAsInC) {
  EXPECT_EQ(value_of("2 + 3 * 4"), 14);
  EXPECT_EQ(value_of(" ( 2+3 ) * 4 "), 20);
  EXPECT_EQ(value_of("20 - 5 - 3"), 12);
  EXPECT_EQ(value_of("20 / 5 * 2 % 5"), 3);
  EXPECT_EQ(value_of("1 || 0 && 0"), 1);
  EXPECT_EQ(value_of("2 < 3 == 4 >= 4"), 1);
  EXPECT_EQ(value_of("!0 + !7 + (2 != 2) + (3 <= 2) + (3 > 2)"), 2);
  EXPECT_EQ(value_of("0 ? 1 : 0 ? 2 : 3"), 3);
}

TEST(ExpressionTest, DivisionRoundsDownAndCdivUp) {
  EXPECT_EQ(value_of("-7 / 2"), -4);
  EXPECT_EQ(value_of("-7 % 2"), 1);
  EXPECT_EQ(value_of("cdiv(7, 2)"), 4);
  EXPECT_EQ(value_of("cdiv(8, 2)"), 4);
  EXPECT_EQ(value_of("cdiv(9223372036854775807, 2)"), std::int64_t{1} << 62);
  EXPECT_EQ(value_of("min(3, 4) * 10 + max(3, 4)"), 34);
  EXPECT_EQ(value_of("pow2(0) + pow2(8) + pow2(9)"), 25);
}

TEST(ExpressionTest, NamesDescribeTheShard) {
  EXPECT_EQ(value_of("h"), 5);
  EXPECT_EQ(value_of("global(h)"), 20);
  EXPECT_EQ(value_of("offset(h)"), 15);
  EXPECT_EQ(value_of("T == 'float32' && T != 'float16' ? sizeof(T) : 0"), 4);
  EXPECT_EQ(value_of("numel(x) * 10 + rank(x)"), 103);
  EXPECT_EQ(value_of("extent(x, 0) * 10 + extent(x, -1)"), 25);
  EXPECT_EQ(value_of("stride(x, 0) * 10 + stride(x, -1)"), 51);
}

TEST(ExpressionTest, MissingDimensionsBroadcast) {
  EXPECT_EQ(value_of("extent(x, -4) + extent(x, 3)"), 2);
  EXPECT_EQ(value_of("stride(x, -4) + stride(x, 1)"), 0);
}

TEST(ExpressionTest, OnlyTheBranchTakenCanFail) {
  EXPECT_EQ(value_of("(0 && 1 / 0) + (1 || 1 / 0) + (1 ? 2 : 1 / 0)"), 3);
  EXPECT_REFUSED(value_of("1 % (h - 5)"), "divides by zero");
  EXPECT_REFUSED(value_of("9223372036854775807 + 1"), "overflows");
  EXPECT_REFUSED(value_of("(-9223372036854775807 - 1) / -1"), "overflows");
  EXPECT_REFUSED(value_of("pow2(9223372036854775807)"), "overflows");
}

TEST(ExpressionTest, MalformedTextIsRefused) {
  EXPECT_REFUSED(value_of(""), "expected a number or a name");
  EXPECT_REFUSED(value_of("1.5"), "unexpected '.5'");
  EXPECT_REFUSED(value_of("min(1)"), "expected ','");
  EXPECT_REFUSED(value_of("w"), "unknown name 'w'; use T, h, x");
  EXPECT_REFUSED(value_of("numel(h)"), "expected a tensor");
  EXPECT_REFUSED(value_of("T + 1"), "a value in quotes");
  EXPECT_REFUSED(value_of(std::string(100000, '(')), "too long");
}

}  // namespace
}  // namespace shardmesh::kernels
