// Quantised tensors through the C++ interface, and the geometry beneath them.

#include "shardmesh/device/quantized.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "shardmesh/checkpoint/checkpoint.h"
#include "shardmesh/device/shardmesh.h"
#include "shardmesh/quantize/arithmetic.h"
#include "shardmesh/quantize/blocks.h"
#include "shardmesh/tests/support/support.h"

namespace shardmesh::testing {
namespace {

using quantize::Rect;
using quantize::Rects;

std::vector<float> floats_of(const View& view) {
  const Tensor whole = default_device().gather(view);
  const auto* first = static_cast<const float*>(whole.data());
  return {first, first + num_elements(whole.shape())};
}

/// FP4 codes times a power of two for each row, which every format holds almost exactly.
std::vector<float> codes_times_powers(const Dims& shape) {
  std::vector<float> values;
  values.reserve(num_elements(shape));
  for (std::int64_t i = 0; i < num_elements(shape); ++i) {
    const auto code = static_cast<std::uint32_t>(i % 8 == 0 ? 7 : i % 3 + 12);
    values.push_back(std::ldexp(quantize::from_e2m1(code), static_cast<int>(i / shape[1] % 3)));
  }
  return values;
}

TEST(QuantizedTest, EveryKindGoesThereAndBackBetweenAnyLayouts) {
  Random random(1);
  const Dims shape = {70, 104};
  std::vector<float> values = codes_times_powers(shape);
  const Tensor whole(values.data(), DType::kFloat32, {shape});
  for (int turn = 0; turn < 48; ++turn) {
    const auto any_layout = [&] { return random.layout(Mesh::local(random.axes(6)), shape, {}); };
    const std::string_view kind = kQuantizedKinds[turn % 4];
    QuantizedOptions options;
    if (kind == "fp8")
      options.block = std::array{kByTensor, kByChannel, BlockShape{8, 32}}[turn % 3];
    const Quantized q =
        empty_quantized(shape, Layout::parse("x=2,y=3:[x(block=8),y(block=32)]"), kind, options);
    default_device().relayout_into(distribute(whole, any_layout()), q);

    const std::vector<View> sources = {q};
    const std::vector layouts = {Layout::parse("x=2:[_,x(block=64)]")};
    const auto moved = std::get<Quantized>(relayout_as_stored(sources, layouts)[0]);
    const std::vector<float> back = floats_of(default_device().relayout(moved, any_layout()));
    ASSERT_EQ(back, floats_of(q)) << q.to_string();
    const float slack = kind.starts_with("mx") ? 0 : 0.07F;
    for (std::size_t i = 0; i < back.size(); ++i)
      ASSERT_NEAR(back[i], values[i], std::abs(values[i]) * slack) << q.to_string() << " at " << i;
  }
}

TEST(QuantizedTest, ItIsAnEndOfATransferAndOfACheckpoint) {
  const std::string folder = ::testing::TempDir() + "quantized-" + std::to_string(getpid());
  std::vector<float> values = codes_times_powers({6, 64});
  const DTensor source =
      distribute(Tensor(values.data(), DType::kFloat32, {{6, 64}}), Layout::parse("x=3:[_,x]"));
  const Quantized q = empty_quantized({6, 64}, Layout::parse("x=2:[x,_]"), "mxfp4");
  Transfer({source}, {q}).run();
  save(folder, {{"w", q}});
  const Quantized loaded = empty_quantized({6, 64}, Layout::parse("x=2:[_,x]"), q.format());
  load_into(folder, {{"w", loaded}});
  const NamedTensors wide = load(folder, {{"w", source.layout()}}, {.dtype = DType::kFloat32});
  std::filesystem::remove_all(folder);
  EXPECT_EQ(floats_of(Quantized(loaded.codes(), loaded.scales(), "mxfp4")), values);
  EXPECT_EQ(floats_of(wide.at("w")), values);
  EXPECT_REFUSED(empty_quantized({6, 64}, source.layout(), "mxfp4"), "x(block=32)");
}

TEST(QuantizedTest, Fp4RoundsToNearestAndTiesToEven) {
  for (std::uint32_t code = 0; code < 7; ++code) {
    const float low = quantize::from_e2m1(code);
    const float tie = (low + quantize::from_e2m1(code + 1)) / 2;
    EXPECT_EQ(quantize::to_e2m1(low), code);
    EXPECT_EQ(quantize::to_e2m1(std::nextafter(tie, 0.0F)), code);
    EXPECT_EQ(quantize::to_e2m1(-tie), code + code % 2 + 8);
    EXPECT_EQ(quantize::to_e2m1(std::nextafter(tie, 9.0F)), code + 1);
  }
  EXPECT_EQ(quantize::to_e2m1(INFINITY), 7);
}

TEST(RulerTest, BlocksStartAfreshAtEachPartAndEachMatrix) {
  const quantize::Ruler ruler(300, 128, {200, 0, 100});
  Dims starts;
  for (std::int64_t block = 0; block <= 6; ++block) starts.push_back(ruler.start_of(block));
  EXPECT_EQ(starts, (Dims{0, 128, 200, 300, 428, 500, 600}));
  EXPECT_EQ(ruler.inner({100, 450}), (Range{128, 428}));
  EXPECT_EQ(ruler.outer({199, 301}), (Range{128, 428}));
  EXPECT_TRUE(ruler.inner({1, 199}).empty());
}

TEST(RectTest, SubtractingLeavesEachOtherElementOnce) {
  Random random(2);
  const auto draw = [&] {
    Rects rects(random.between(0, 5));
    for (Rect& rect : rects) {
      rect = {{random.between(0, 6), random.between(4, 10)},
              {random.between(0, 6), random.between(4, 10)}};
    }
    return rects;
  };
  for (int turn = 0; turn < 300; ++turn) {
    const Rects kept = draw();
    const Rects taken = draw();
    const Rects left = subtract(kept, taken);
    for (std::int64_t i = 0; i < 100; ++i) {
      const auto count = [&](const Rects& rects) {
        const Rect one{{i / 10, i / 10 + 1}, {i % 10, i % 10 + 1}};
        return std::ranges::count_if(rects,
                                     [&](const Rect& rect) { return !(rect & one).empty(); });
      };
      ASSERT_EQ(count(left), count(kept) > 0 && count(taken) == 0 ? 1 : 0);
    }
  }
}

}  // namespace
}  // namespace shardmesh::testing
