#include "shardmesh/quantize/format.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "shardmesh/core/fail.h"
#include "shardmesh/core/hash.h"

namespace shardmesh {
namespace {

/// What a kind allows. The first of each list is the default.
struct Choices {
  BlockShape block;
  std::vector<DType> scale_dtypes;
  std::vector<ScaleRecipe> recipes;
};

Choices choices_of(QuantizedKind kind) {
  using enum ScaleRecipe;
  switch (kind) {
    case QuantizedKind::kFp8:
      return {{128, 128},
              {DType::kFloat32, DType::kFloat8E8M0FNU, DType::kBFloat16, DType::kFloat16},
              {kVllm, kTransformers}};
    case QuantizedKind::kMxFp8:
      return {{1, 32}, {DType::kFloat8E8M0FNU}, {kCeil, kFloor, kEven}};
    case QuantizedKind::kMxFp4:
      return {{1, 32}, {DType::kFloat8E8M0FNU}, {kFloor, kCeil, kEven}};
    default:
      return {{1, 16}, {DType::kFloat8E4M3FN}, {kNvidia}};
  }
}

template <class T>
T choose(std::string_view operation, std::string_view kind, std::string_view what,
         std::optional<T> given, const std::vector<T>& allowed) {
  if (!given) return allowed[0];
  if (std::ranges::find(allowed, *given) != allowed.end()) return *given;
  std::vector<std::string_view> names;
  names.reserve(allowed.size());
  for (const T choice : allowed) names.push_back(name(choice));
  fail("{}: the {} of {} cannot be {}; give {}", operation, what, kind, name(*given),
       fmt::join(names, " or "));
}

}  // namespace

std::string_view name(QuantizedKind kind) { return kQuantizedKinds[static_cast<int>(kind)]; }
std::string_view name(ScaleRecipe recipe) { return kScaleRecipes[static_cast<int>(recipe)]; }

ScaleRecipe parse_scale_recipe(std::string_view text) {
  const auto* const found = std::ranges::find(kScaleRecipes, text);
  if (found == kScaleRecipes.end()) {
    fail("there is no recipe '{}'; give one of {}", text, fmt::join(kScaleRecipes, ", "));
  }
  return static_cast<ScaleRecipe>(found - kScaleRecipes.begin());
}

QuantizedFormat QuantizedFormat::of(std::string_view operation, std::string_view kind,
                                    const QuantizedOptions& options) {
  const auto* const found = std::ranges::find(kQuantizedKinds, kind);
  if (found == kQuantizedKinds.end()) {
    fail("{}: there is no quantised format '{}'; give one of {}", operation, kind,
         fmt::join(kQuantizedKinds, ", "));
  }
  QuantizedFormat format{.kind = static_cast<QuantizedKind>(found - kQuantizedKinds.begin())};
  const Choices choices = choices_of(format.kind);
  format.block = options.block.value_or(choices.block);
  if (format.kind != QuantizedKind::kFp8 && format.block != choices.block) {
    fail("{}: the block of {} is always {}, not {}; leave block out", operation, kind,
         block_to_string(choices.block), block_to_string(format.block));
  }
  for (const std::int64_t side : format.block) {
    if (side > 0 || side == kWholeSide) continue;
    fail("{}: block is {}; give sizes of 1 or more, or -1 for a whole dimension", operation,
         block_to_string(format.block));
  }
  format.scale_dtype =
      choose(operation, kind, "scale dtype", options.scale_dtype, choices.scale_dtypes);
  format.recipe = choose(operation, kind, "recipe", options.recipe, choices.recipes);
  format.precision = choose<DType>(operation, kind, "precision", options.precision,
                                   {DType::kFloat32, DType::kBFloat16});
  if (options.power_of_two && format.has_global_scale()) {
    fail("{}: the scales of nvfp4 are not powers of two; use mxfp4", operation);
  }
  format.power_of_two = options.power_of_two || format.scale_dtype == DType::kFloat8E8M0FNU;
  format.segments = options.segments.value_or(FusedParts{});
  return format;
}

std::string QuantizedFormat::to_string() const {
  if (kind != QuantizedKind::kFp8) return std::string(name(kind));
  return fmt::format("fp8(block={}, {}{} scales)", block_to_string(block),
                     power_of_two && scale_dtype != DType::kFloat8E8M0FNU ? "power-of-two " : "",
                     name(scale_dtype));
}

std::uint64_t QuantizedFormat::hash() const {
  Hasher hasher;
  hasher.add(kind).add(block[0]).add(block[1]).add(scale_dtype).add(power_of_two);
  return hasher.add(recipe).add(precision).add_all(segments[0]).add_all(segments[1]).value();
}

std::string block_to_string(const BlockShape& block) {
  if (block == kByChannel) return "\"channel\"";
  if (block == kByTensor) return "\"tensor\"";
  return fmt::format("({}, {})", block[0], block[1]);
}

}  // namespace shardmesh
