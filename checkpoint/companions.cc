#include "shardmesh/checkpoint/companions.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/file.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/checkpoint/reader.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/json.h"
#include "shardmesh/core/text.h"

namespace shardmesh::checkpoint {
namespace {

using quantize::Ruler;
using Rulers = std::vector<Ruler>;

constexpr std::array kSuffixes = {kBlockScaleSuffix, kScaleSuffix, kGlobalScaleSuffix,
                                  kGlobalDivisorSuffix, kEdgesSuffix};
/// In the place of "weight", they scale the layer's activations.
constexpr std::array<std::string_view, 3> kSiblings = {"input_scale", "input_global_scale",
                                                       "activation_scale"};
constexpr std::string_view kPacked = "_packed";
/// The elements that share an exponent in the microscaling formats.
constexpr std::int64_t kMicroBlock = 32;
constexpr std::int64_t kNvidiaBlock = 16;

bool is_narrow(DType dtype) { return is_float(dtype) ? size_of(dtype) == 1 : !is_complex(dtype); }

const StoredTensor* find_codes(const Catalog& catalog, const std::string& stem) {
  for (const std::string& name : {stem, stem + std::string(kPacked)}) {
    const StoredTensor* found = catalog.find(name);
    if (found != nullptr && is_narrow(found->dtype)) return found;
  }
  return nullptr;
}

std::string stem_of(const StoredTensor& codes) {
  return codes.name.substr(
      0, codes.name.size() - (codes.name.ends_with(kPacked) ? kPacked.size() : 0));
}

const StoredTensor* companion(const Catalog& catalog, const StoredTensor& codes,
                              std::string_view suffix) {
  return is_narrow(codes.dtype) ? catalog.find(stem_of(codes).append(suffix)) : nullptr;
}

/// Bytes with scales of one byte each are taken for FP4. Those with wider scales are integers.
bool is_fp4(const Catalog& catalog, const StoredTensor& codes) {
  if (codes.dtype == DType::kFloat4E2M1FNx2) return !scales_of(catalog, codes).empty();
  return codes.dtype == DType::kUInt8 &&
         std::ranges::any_of(scales_of(catalog, codes),
                             [](const auto* scale) { return size_of(scale->dtype) == 1; });
}

bool is_fnuz(DType dtype) {
  return dtype == DType::kFloat8E4M3FNUZ || dtype == DType::kFloat8E5M2FNUZ;
}

/// The `weight_block_size` of the folder's `quantization_config`; empty if it states none.
Dims configured_block(const Catalog& catalog) {
  try {
    const File file = File::open(join_path(catalog.folder, "config.json"));
    const JsonDocument config(decode_text(file.read({0, file.size()})));
    return config.root()["quantization_config"]["weight_block_size"].counts();
  } catch (const Error&) {
    return {};
  }
}

/// The block with which dimension `d` of the codes has `count` scales; 0 if there is none.
std::int64_t find_block(const Catalog* catalog, const Dims& shape, std::size_t d,
                        std::int64_t count) {
  const std::int64_t size = std::max<std::int64_t>(shape[d], 1);
  if (count <= 1) return count == 1 || shape[d] == 0 ? size : 0;
  const auto fits = [&](std::int64_t block) { return block > 0 && ceil_div(size, block) == count; };
  const std::int64_t least = ceil_div(size, count);
  if (!fits(least)) return 0;
  if (catalog != nullptr && fits(least + 1)) {  // The shapes leave it open.
    const Dims stated = configured_block(*catalog);
    if (d + stated.size() >= shape.size() && !stated.empty()) {
      const std::int64_t block = stated[d + stated.size() - shape.size()];
      return fits(block) ? block : 0;
    }
  }
  const auto round = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(least)));
  return fits(round) ? round : size % count == 0 ? least : 0;
}

/// Empty if the shapes do not fit. Scales of a lower rank go with the leading dimensions.
std::optional<Rulers> find_blocks(const Catalog* catalog, const Dims& shape, const Dims& scales) {
  Dims counts = num_elements(scales) == 1 ? Dims() : scales;
  if (counts.size() > shape.size() ||
      (counts.size() < shape.size() && !std::equal(counts.begin(), counts.end(), shape.begin()))) {
    return std::nullopt;
  }
  counts.resize(shape.size(), 1);
  Rulers blocks;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    const std::int64_t block = find_block(catalog, shape, d, counts[d]);
    if (block == 0) return std::nullopt;
    blocks.emplace_back(shape[d], block);
  }
  return blocks;
}

std::optional<Rulers> if_they_fit(Rulers blocks, const Dims& scales) {
  const bool fit = std::ranges::equal(blocks, scales, {}, &Ruler::num_blocks);
  return fit ? std::optional(std::move(blocks)) : std::nullopt;
}

std::optional<Rulers> blocks_in_rows(const Dims& shape, std::int64_t block, const Dims& scales) {
  Rulers blocks;
  for (std::size_t d = 0; d < shape.size(); ++d)
    blocks.emplace_back(shape[d], d + 1 == shape.size() ? block : 1);
  return if_they_fit(std::move(blocks), scales);
}

std::optional<Rulers> blocks_between(const Catalog& catalog, const StoredTensor& edges,
                                     const Dims& shape, const Dims& scales) {
  if (edges.dtype != DType::kInt64 || shape.size() < 2 || scales.size() != shape.size() ||
      edges.shape != Dims{scales.back() + scales[scales.size() - 2] + 2}) {
    return std::nullopt;
  }
  const Dims all = read_whole<std::int64_t>(catalog, edges, DType::kInt64);
  auto edge = all.begin();
  Rulers blocks;
  for (std::size_t d = 0; d + 2 < shape.size(); ++d) blocks.emplace_back(shape[d], 1);
  for (std::size_t d = shape.size() - 2; d < shape.size(); ++d, ++edge) {
    if (*edge != 0) return std::nullopt;
    Dims parts;
    for (; std::ssize(parts) < scales[d]; ++edge) {
      if (edge[1] <= *edge) return std::nullopt;
      parts.push_back(edge[1] - *edge);
    }
    if (*edge != shape[d]) return std::nullopt;
    blocks.emplace_back(shape[d], kWholeSide, parts);
  }
  return if_they_fit(std::move(blocks), scales);
}

/// Works out the Scaling of one tensor of codes, or says why it cannot.
class Interpreter {
 public:
  Interpreter(std::string_view operation, const Catalog& catalog, const StoredTensor& codes,
              DType dtype)
      : operation_(operation),
        catalog_(catalog),
        codes_(codes),
        dtype_(dtype),
        packed_(is_fp4(catalog, codes)),
        found_(scales_of(catalog, codes)) {}

  Scaling interpret() {
    for (const StoredTensor* tensor : found_) catalog_.check_readable(*tensor);
    if (size_of(dtype_) == 1) refuse("that dtype is no wider");
    const StoredTensor* edges = take(kEdgesSuffix);
    Scaling scaling{.shape = codes_.shape, .packing = packed_ ? 2 : 1};
    scaling.scales = take(kBlockScaleSuffix);
    if (scaling.scales == nullptr) scaling.scales = take(kScaleSuffix);
    const bool nvidia =
        packed_ && scaling.scales != nullptr && scaling.scales->dtype == DType::kFloat8E4M3FN;
    if (nvidia) {
      scaling.global = take(kGlobalScaleSuffix);
      scaling.global_divides = scaling.global == nullptr;
      if (scaling.global_divides) scaling.global = take(kGlobalDivisorSuffix);
    }
    if (scaling.scales == nullptr || !found_.empty()) {
      refuse(packed_ ? "FP4 codes have one weight_scale, and NVFP4 also one global scale"
                     : "float8 codes have just one weight_scale or weight_scale_inv");
    }
    blamed_ = scaling.scales;
    if (packed_ && codes_.shape.empty()) refuse("packed codes have at least one dimension");
    if (packed_) scaling.shape.back() *= 2;
    const Dims& counts = scaling.scales->shape;
    const std::optional<Rulers> blocks =
        edges != nullptr ? blocks_between(catalog_, *edges, scaling.shape, counts)
        : packed_ ? blocks_in_rows(scaling.shape, nvidia ? kNvidiaBlock : kMicroBlock, counts)
                  : find_blocks(&catalog_, scaling.shape, counts);
    if (!blocks) {
      refuse(fmt::format("no {} gives shape {} scales of shape {}",
                         edges != nullptr ? "block in " + quote(edges->name) : "known block",
                         to_string(scaling.shape), to_string(counts)));
    }
    scaling.blocks = *blocks;
    nvidia ? check_global(scaling) : check_dtype(scaling);
    return scaling;
  }

 private:
  [[noreturn]] void refuse(const std::string& reason) const {
    const StoredTensor* blamed = found_.empty() ? blamed_ : found_.back();
    fail(
        "{}: cannot dequantise tensor {} to {} with {}, because {}; read it as {}, to get its "
        "codes",
        operation_, quote(codes_.name), name(dtype_), quote(blamed->name), reason,
        name(codes_.dtype));
  }

  const StoredTensor* take(std::string_view suffix) {
    const StoredTensor* tensor = companion(catalog_, codes_, suffix);
    if (std::erase(found_, tensor) > 0) blamed_ = tensor;
    return tensor;
  }

  void check_dtype(const Scaling& scaling) const {
    const DType dtype = scaling.scales->dtype;
    const bool are_exponents =
        dtype == DType::kUInt8 && !scaling.blocks.empty() &&
        (packed_ || scaling.blocks.back().longest() == std::min(kMicroBlock, scaling.shape.back()));
    if (dtype == DType::kFloat8E8M0FNU || are_exponents || (is_float(dtype) && !packed_)) return;
    refuse(fmt::format("the scales are {}, and not {}'s exponents", name(dtype),
                       packed_ ? "MXFP4" : "MXFP8"));
  }

  void check_global(const Scaling& scaling) {
    if (scaling.global == nullptr)
      refuse("NVFP4 also needs a weight_scale_2 or a weight_global_scale");
    blamed_ = scaling.global;
    const std::int64_t count = num_elements(scaling.global->shape);
    const bool by_matrix = scaling.shape.size() >= 2 &&
                           count == num_elements(quantize::global_scale_shape(scaling.shape));
    if (!is_float(scaling.global->dtype) || (count != 1 && !by_matrix))
      refuse("a global scale is one float, or one for each matrix");
  }

  std::string_view operation_;
  const Catalog& catalog_;
  const StoredTensor& codes_;
  DType dtype_;
  bool packed_;
  std::vector<const StoredTensor*> found_;  // Those not yet accounted for.
  const StoredTensor* blamed_ = nullptr;
};

}  // namespace

const StoredTensor* find_stored(const Catalog& catalog, const std::string& name) {
  if (const StoredTensor* found = catalog.find(name)) return found;
  const StoredTensor* packed = catalog.find(name + std::string(kPacked));
  return packed != nullptr && is_fp4(catalog, *packed) ? packed : nullptr;
}

const StoredTensor* codes_of(const Catalog& catalog, const StoredTensor& scale) {
  const std::string& name = scale.name;
  const auto without = [&](std::string_view end) {
    return name.substr(0, name.size() - end.size());
  };
  const StoredTensor* codes = nullptr;
  for (const std::string_view suffix : kSuffixes) {
    if (codes == nullptr && name.ends_with(suffix)) codes = find_codes(catalog, without(suffix));
  }
  for (const std::string_view sibling : kSiblings) {
    if (codes == nullptr && name.ends_with(sibling))
      codes = find_codes(catalog, without(sibling) + "weight");
  }
  return codes;
}

std::vector<const StoredTensor*> scales_of(const Catalog& catalog, const StoredTensor& codes) {
  std::vector<const StoredTensor*> found;
  for (const std::string_view suffix : kSuffixes) {
    if (const StoredTensor* scale = companion(catalog, codes, suffix)) found.push_back(scale);
  }
  return found;
}

DType dtype_under(std::string_view operation, const Catalog& catalog, const StoredTensor& tensor,
                  std::optional<DType> wanted) {
  const DType cast = cast_dtype(operation, tensor.dtype, wanted);
  if (wanted && size_of(*wanted) > 1 &&
      (is_fp4(catalog, tensor) || (is_fnuz(tensor.dtype) && !scales_of(catalog, tensor).empty()))) {
    return *wanted;
  }
  return cast != tensor.dtype && codes_of(catalog, tensor) != nullptr ? tensor.dtype : cast;
}

std::map<std::string, Dims> shapes_under(std::string_view operation, const Catalog& catalog,
                                         std::optional<DType> wanted) {
  std::map<std::string, Dims> shapes = catalog.shapes();
  for (const StoredTensor& tensor : catalog.tensors) {
    if (dtype_under(operation, catalog, tensor, wanted) == tensor.dtype) continue;
    if (is_fp4(catalog, tensor) && !tensor.shape.empty()) {
      if (find_stored(catalog, stem_of(tensor)) != &tensor) continue;  // Its name is taken.
      shapes.erase(tensor.name);
      (shapes[stem_of(tensor)] = tensor.shape).back() *= 2;
    }
    for (const StoredTensor* scale : scales_of(catalog, tensor)) shapes.erase(scale->name);
  }
  return shapes;
}

Reading reading_as(std::string_view operation, const Catalog& catalog, const std::string& name,
                   DType dtype) {
  const StoredTensor& tensor = *find_stored(catalog, name);
  catalog.check_readable(tensor);
  if (tensor.name != name && !is_float(dtype)) {
    fail("{}: tensor {} is stored packed, as {}; give a dtype to dequantise it to, or ask for that",
         operation, quote(name), quote(tensor.name));
  }
  if (dtype == tensor.dtype) return {&tensor, dtype};
  if (const StoredTensor* codes = codes_of(catalog, tensor)) {
    if (size_of(dtype) > size_of(tensor.dtype)) return {&tensor, dtype};
    fail("{}: tensor {} has the scales of {} in {}, and {} would round them; keep their dtype",
         operation, quote(tensor.name), quote(codes->name), shardmesh::name(tensor.dtype),
         shardmesh::name(dtype));
  }
  const bool are_codes = is_float(tensor.dtype) || is_fnuz(tensor.dtype) || is_fp4(catalog, tensor);
  if (!are_codes || !is_float(dtype) || scales_of(catalog, tensor).empty()) return {&tensor, dtype};
  return {&tensor, dtype, Interpreter(operation, catalog, tensor, dtype).interpret()};
}

Reading reading_under(std::string_view operation, const Catalog& catalog, const std::string& name,
                      std::optional<DType> wanted) {
  const StoredTensor& tensor = *find_stored(catalog, name);
  const bool asks_for_codes = name.ends_with(kPacked) && is_fp4(catalog, tensor);
  return reading_as(
      operation, catalog, name,
      asks_for_codes ? tensor.dtype : dtype_under(operation, catalog, tensor, wanted));
}

std::optional<Rulers> implied_blocks(const Dims& shape, const Dims& scales,
                                     const QuantizedFormat& format) {
  return format.packing() == 2 ? blocks_in_rows(shape, format.block[1], scales)
                               : find_blocks(nullptr, shape, scales);
}

}  // namespace shardmesh::checkpoint
