#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "shardmesh/core/dtype.h"
#include "shardmesh/core/shape.h"

#pragma GCC visibility push(default)
namespace shardmesh {

/// What the codes and the scales of a quantised tensor are.
enum class QuantizedKind : std::uint8_t {
  kFp8,    ///< E4M3 codes, and a scale for each block of any size.
  kMxFp8,  ///< E4M3 codes, and an E8M0 scale for each 32 in a row.
  kMxFp4,  ///< E2M1 codes, two to a byte, and an E8M0 scale for each 32 in a row.
  kNvFp4,  ///< E2M1 codes, an E4M3 scale for each 16 in a row, and a float32 one for each matrix.
};
inline constexpr std::array<std::string_view, 4> kQuantizedKinds = {"fp8", "mxfp8", "mxfp4",
                                                                    "nvfp4"};
std::string_view name(QuantizedKind kind);

/// Whose arithmetic turns a block's largest magnitude into its scale. docs/quantized.md has each.
enum class ScaleRecipe : std::uint8_t {
  kVllm,          ///< For fp8.
  kTransformers,  ///< For fp8.
  kFloor,         ///< For the MX kinds: the OCP specification's, which may clip.
  kCeil,          ///< For the MX kinds: never clips.
  kEven,          ///< For the MX kinds: rounds the magnitude to a code's precision first.
  kNvidia,        ///< For nvfp4.
};
inline constexpr std::array<std::string_view, 6> kScaleRecipes = {"vllm", "transformers", "floor",
                                                                  "ceil", "even",         "nvidia"};
std::string_view name(ScaleRecipe recipe);
ScaleRecipe parse_scale_recipe(std::string_view text);

/// The rows and columns that share a scale.
using BlockShape = std::array<std::int64_t, 2>;
/// As a side of a block: all of the dimension, or of each of its fused parts.
inline constexpr std::int64_t kWholeSide = -1;
inline constexpr BlockShape kByChannel = {1, kWholeSide};
inline constexpr BlockShape kByTensor = {kWholeSide, kWholeSide};

/// The sizes of the fused parts along the rows, and along the columns. None means one part.
using FusedParts = std::array<Dims, 2>;

struct QuantizedOptions {
  /// Only fp8 has a choice. Its default is 128 by 128.
  std::optional<BlockShape> block;
  /// Only fp8 has a choice: float32, the default, or float8_e8m0fnu.
  std::optional<DType> scale_dtype;
  /// Rounds float32 scales up to powers of two.
  bool power_of_two = false;
  /// The default is vllm for fp8, ceil for mxfp8, and floor for mxfp4.
  std::optional<ScaleRecipe> recipe;
  /// With bfloat16, a source is rounded to that first, as if a server had been sent it so.
  DType precision = DType::kFloat32;
  /// Blocks start afresh at each fused part. The default is the `segments` of the layout.
  std::optional<FusedParts> segments;
};

/// A kind with all of its options decided. Plain data.
struct QuantizedFormat {
  /// Throws InvalidArgument, naming `operation`, if an option does not go with the kind.
  static QuantizedFormat of(std::string_view operation, std::string_view kind,
                            const QuantizedOptions& options);

  QuantizedKind kind;
  BlockShape block;
  DType scale_dtype;
  bool power_of_two;
  ScaleRecipe recipe;
  DType precision;
  FusedParts segments;

  /// The values in one element of the codes.
  int packing() const {
    return kind == QuantizedKind::kMxFp4 || kind == QuantizedKind::kNvFp4 ? 2 : 1;
  }
  DType code_dtype() const {
    return packing() == 2 ? DType::kFloat4E2M1FNx2 : DType::kFloat8E4M3FN;
  }
  bool has_global_scale() const { return kind == QuantizedKind::kNvFp4; }
  /// Whether quantising can write these scales without rounding them.
  bool is_writable() const {
    return scale_dtype != DType::kBFloat16 && scale_dtype != DType::kFloat16;
  }
  /// What the stored bits mean: "fp8(block=(128, 128), float32 scales)", or "mxfp4".
  std::string to_string() const;
  /// The same in every process.
  std::uint64_t hash() const;

  bool operator==(const QuantizedFormat&) const = default;
};

/// As Python takes it: `(128, 128)`, `"channel"` or `"tensor"`.
std::string block_to_string(const BlockShape& block);

}  // namespace shardmesh
#pragma GCC visibility pop
