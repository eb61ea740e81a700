#include "shardmesh/checkpoint/companions.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "shardmesh/checkpoint/error.h"
#include "shardmesh/checkpoint/file.h"
#include "shardmesh/checkpoint/path.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/notation/json_document.h"
#include "shardmesh/notation/pasted.h"

namespace shardmesh::checkpoint {
namespace {

/// What follows a weight's name. The first two multiply its codes, and the others its scales.
constexpr std::array<std::string_view, 4> kSuffixes = {"_scale_inv", "_scale", "_scale_2",
                                                       "_global_scale"};
/// In the place of "weight", they scale the layer's activations.
constexpr std::array<std::string_view, 3> kSiblings = {"input_scale", "input_global_scale",
                                                       "activation_scale"};
constexpr std::string_view kPacked = "_packed";
/// The elements that share an exponent in the microscaling formats.
constexpr std::int64_t kMicroBlock = 32;

bool is_narrow(DType dtype) { return is_float(dtype) ? size_of(dtype) == 1 : !is_complex(dtype); }

const StoredTensor* find_codes(const Catalog& catalog, const std::string& stem) {
  for (const std::string& name : {stem, stem + std::string(kPacked)}) {
    const StoredTensor* found = catalog.find(name);
    if (found != nullptr && is_narrow(found->dtype)) return found;
  }
  return nullptr;
}

std::vector<const StoredTensor*> scales_of(const Catalog& catalog, const StoredTensor& codes) {
  std::vector<const StoredTensor*> found;
  std::string_view stem = codes.name;
  if (stem.ends_with(kPacked)) stem.remove_suffix(kPacked.size());
  for (const std::string_view suffix : kSuffixes) {
    const StoredTensor* scale =
        is_narrow(codes.dtype) ? catalog.find(fmt::format("{}{}", stem, suffix)) : nullptr;
    if (scale != nullptr) found.push_back(scale);
  }
  return found;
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
std::int64_t find_block(const Catalog& catalog, const Dims& shape, std::size_t d,
                        std::int64_t count) {
  const std::int64_t size = std::max<std::int64_t>(shape[d], 1);
  if (count <= 1) return count == 1 || shape[d] == 0 ? size : 0;
  const auto fits = [&](std::int64_t block) { return block > 0 && ceil_div(size, block) == count; };
  const std::int64_t least = ceil_div(size, count);
  if (!fits(least)) return 0;
  if (fits(least + 1)) {  // The shapes leave it open.
    const Dims stated = configured_block(catalog);
    if (d + stated.size() >= shape.size() && !stated.empty()) {
      const std::int64_t block = stated[d + stated.size() - shape.size()];
      return fits(block) ? block : 0;
    }
  }
  const auto round = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(least)));
  return fits(round) ? round : size % count == 0 ? least : 0;
}

/// Empty if the shapes do not fit. Scales of a lower rank go with the leading dimensions.
std::optional<Dims> find_blocks(const Catalog& catalog, const Dims& shape, const Dims& scales) {
  Dims counts = num_elements(scales) == 1 ? Dims() : scales;
  if (counts.size() > shape.size() ||
      (counts.size() < shape.size() && !std::equal(counts.begin(), counts.end(), shape.begin()))) {
    return std::nullopt;
  }
  counts.resize(shape.size(), 1);
  Dims blocks;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (blocks.emplace_back(find_block(catalog, shape, d, counts[d])) == 0) return std::nullopt;
  }
  return blocks;
}

}  // namespace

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

bool has_scales(const Catalog& catalog, const StoredTensor& codes) {
  return !scales_of(catalog, codes).empty();
}

DType dtype_under(std::string_view operation, const Catalog& catalog, const StoredTensor& tensor,
                  std::optional<DType> wanted) {
  const DType cast = cast_dtype(operation, tensor.dtype, wanted);
  return cast != tensor.dtype && codes_of(catalog, tensor) != nullptr ? tensor.dtype : cast;
}

std::map<std::string, Dims> shapes_under(std::string_view operation, const Catalog& catalog,
                                         std::optional<DType> wanted) {
  std::map<std::string, Dims> shapes = catalog.shapes();
  for (const StoredTensor& tensor : catalog.tensors) {
    if (dtype_under(operation, catalog, tensor, wanted) == tensor.dtype) continue;
    for (const StoredTensor* scale : scales_of(catalog, tensor)) shapes.erase(scale->name);
  }
  return shapes;
}

std::optional<Scaling> find_scaling(std::string_view operation, const Catalog& catalog,
                                    const StoredTensor& tensor, DType dtype) {
  if (dtype == tensor.dtype) return std::nullopt;
  if (const StoredTensor* codes = codes_of(catalog, tensor)) {
    if (size_of(dtype) > size_of(tensor.dtype)) return std::nullopt;
    fail("{}: tensor {} has the scales of {} in {}, and {} would round them; keep their dtype",
         operation, quote(tensor.name), quote(codes->name), name(tensor.dtype), name(dtype));
  }
  const std::vector<const StoredTensor*> found = scales_of(catalog, tensor);
  if (found.empty()) return std::nullopt;
  const StoredTensor& scales = *found.back();
  const auto refuse = [&](const std::string& reason) {
    fail(
        "{}: cannot dequantise tensor {} to {} with {}, because {}; read it as {}, to get its "
        "codes",
        operation, quote(tensor.name), name(dtype), quote(scales.name), reason, name(tensor.dtype));
  };
  catalog.check_readable(scales);
  if (size_of(dtype) == 1) refuse("that dtype is no wider");
  if (found.size() > 1 || scales.name.ends_with(kSuffixes[2]) ||
      scales.name.ends_with(kSuffixes[3])) {
    refuse("float8 codes have just one weight_scale or weight_scale_inv");
  }
  const std::optional<Dims> block = find_blocks(catalog, tensor.shape, scales.shape);
  if (!block) {
    refuse(fmt::format("no known block gives shape {} scales of shape {}", to_string(tensor.shape),
                       to_string(scales.shape)));
  }
  Scaling scaling{&scales, block.value_or(Dims())};
  const bool are_exponents = scales.dtype == DType::kUInt8 && !scaling.block.empty() &&
                             scaling.block.back() == std::min(kMicroBlock, tensor.shape.back());
  if (!is_float(scales.dtype) && scales.dtype != DType::kFloat8E8M0FNU && !are_exponents) {
    refuse(fmt::format("the scales are {}, and not MXFP8's exponents", name(scales.dtype)));
  }
  return scaling;
}

}  // namespace shardmesh::checkpoint
