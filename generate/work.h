#pragma once

// The work of `generate`, shared by the CPU and the GPU.
//
// The whole tensor is cut into *groups* of consecutive elements, each drawn from its number alone.
// A row's *slots* are the groups that it touches, of which the first and last may stick out.

#include "shardmesh/generate/generate.h"
#include "shardmesh/generate/random.h"

namespace shardmesh::generation {

template <class Element>
inline constexpr std::size_t kDrawsPerBlock = sizeof(Element) == 8 ? 2 : 4;

/// Each distribution has a stream of its own, so that one seed gives them independent values.
SHARDMESH_INLINE random::Block block_of(const Generator& generator, std::uint64_t group) {
  return random::philox(
      {static_cast<std::uint32_t>(group), static_cast<std::uint32_t>(group >> 32U),
       static_cast<std::uint32_t>(generator.kind), 0},
      generator.seed);
}

struct Constant {
  using Element = std::uint8_t;
  using Group = std::array<Element, 16>;

  static SHARDMESH_INLINE Group draw(const Generator& generator, std::uint64_t /*group*/) {
    return generator.pattern;
  }
};

template <class Unsigned>
struct UniformInteger {
  using Element = Unsigned;
  using Group = std::array<Element, 2>;

  static SHARDMESH_INLINE Group draw(const Generator& generator, std::uint64_t group) {
    const random::Block block = block_of(generator, group);
    Group values;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto bits = random::word<std::uint64_t>(block, i);
      values[i] = static_cast<Element>(generator.first + random::below(bits, generator.count));
    }
    return values;
  }
};

template <class Float>
struct UniformFloat {
  using Element = Float;
  using Group = std::array<Element, kDrawsPerBlock<Element>>;

  static SHARDMESH_INLINE Group draw(const Generator& generator, std::uint64_t group) {
    using Real = Wide<Float>;
    const random::Block block = block_of(generator, group);
    const auto least = static_cast<Real>(generator.least);
    const auto most = static_cast<Real>(generator.most);
    Group values;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const Real x = random::unit<Real>(random::word<random::WordOf<Real>>(block, i));
      const Real y = static_cast<Real>(generator.offset) + static_cast<Real>(generator.scale) * x;
      values[i] = narrow<Float>(y < least ? least : y > most ? most : y);
    }
    return values;
  }
};

template <class Float>
struct Normal {
  using Element = Float;
  using Group = std::array<Element, kDrawsPerBlock<Element>>;

  static SHARDMESH_INLINE Group draw(const Generator& generator, std::uint64_t group) {
    using Real = Wide<Float>;
    using Word = random::WordOf<Real>;
    const random::Block block = block_of(generator, group);
    const auto mean = static_cast<Real>(generator.offset);
    const auto deviation = static_cast<Real>(generator.scale);
    Group values;
    for (std::size_t i = 0; i < values.size(); i += 2) {
      const auto pair =
          random::normal_pair<Real>(random::word<Word>(block, i), random::word<Word>(block, i + 1));
      values[i] = narrow<Float>(mean + deviation * pair[0]);
      values[i + 1] = narrow<Float>(mean + deviation * pair[1]);
    }
    return values;
  }
};

/// Calls `visit` with a value of the type, among those above, that draws for `generator`.
template <class Visit>
void visit_distribution(const Generator& generator, Visit visit) {
  if (generator.kind == Generator::Kind::kConstant) return visit(Constant{});
  const auto visit_real = [&](auto element) {
    using Float = decltype(element);
    if (generator.kind == Generator::Kind::kNormal) return visit(Normal<Float>{});
    return visit(UniformFloat<Float>{});
  };
  // clang-format off
  switch (generator.dtype) {
    case DType::kInt8: case DType::kUInt8: return visit(UniformInteger<std::uint8_t>{});
    case DType::kInt16: case DType::kUInt16: return visit(UniformInteger<std::uint16_t>{});
    case DType::kInt32: case DType::kUInt32: return visit(UniformInteger<std::uint32_t>{});
    case DType::kInt64: case DType::kUInt64: return visit(UniformInteger<std::uint64_t>{});
    case DType::kFloat8E4M3FN: return visit_real(Float8E4M3FN{});
    case DType::kFloat8E5M2: return visit_real(Float8E5M2{});
    case DType::kFloat16: return visit_real(Float16{});
    case DType::kBFloat16: return visit_real(BFloat16{});
    case DType::kFloat32: return visit_real(float{});
    default: return visit_real(double{});
  }
  // clang-format on
}

/// The slots of a box, numbered row by row.
template <class Distribution>
class Slots {
 public:
  using Element = typename Distribution::Element;
  using Group = typename Distribution::Group;
  static constexpr std::uint64_t kGroup = sizeof(Group) / sizeof(Element);

  struct Row {
    Element* data;
    std::uint64_t global_start;
  };

  SHARDMESH_INLINE explicit Slots(const GeneratedBox& box) : box_(box) {
    auto misaligned = static_cast<std::uint64_t>(box.global_start);
    for (std::int64_t d = 0; d < box.num_dims; ++d) {
      rows_ *= box.dims[d].extent;
      misaligned |= static_cast<std::uint64_t>(box.dims[d].global_stride);
    }
    const std::uint64_t lead = misaligned % kGroup != 0 ? kGroup - 1 : 0;
    per_row_ = (lead + box.row_length + kGroup - 1) / kGroup;
  }

  SHARDMESH_INLINE std::uint64_t per_row() const { return per_row_; }
  SHARDMESH_INLINE std::uint64_t size() const { return rows_ * per_row_; }

  SHARDMESH_INLINE Row row(std::uint64_t number) const {
    Row row{static_cast<Element*>(box_.data), static_cast<std::uint64_t>(box_.global_start)};
    for (std::int64_t d = 0; d < box_.num_dims; ++d) {
      const GeneratedBox::Dim& dim = box_.dims[d];
      const std::uint64_t outer = d + 1 < box_.num_dims ? number / dim.extent : 0;
      const std::uint64_t index = number - outer * dim.extent;
      row.data += index * dim.local_stride;
      row.global_start += index * dim.global_stride;
      number = outer;
    }
    return row;
  }

  SHARDMESH_INLINE void write(const Generator& generator, const Row& row,
                              std::uint64_t slot) const {
    constexpr auto kSize = static_cast<std::int64_t>(kGroup);
    const std::uint64_t group = row.global_start / kGroup + slot;
    const auto column = static_cast<std::int64_t>(group * kGroup - row.global_start);
    if (column >= box_.row_length) return;
    const Group values = Distribution::draw(generator, group);
    if (column >= 0 && column + kSize <= box_.row_length && is_aligned(row.data + column))
      return store_whole(row.data + column, values);
    for (std::int64_t i = 0; i < kSize; ++i) {
      if (column + i >= 0 && column + i < box_.row_length) row.data[column + i] = values[i];
    }
  }

  /// Writes every `kStep`th slot from `slot` on, among the next `most`. Returns how many, which is
  /// at least one.
  template <unsigned kStep>
  SHARDMESH_INLINE unsigned write_some(const Generator& generator, const Row& row,
                                       std::uint64_t slot, unsigned most) const {
    const std::uint64_t first = row.global_start / kGroup + slot;
    const auto column = static_cast<std::int64_t>(first * kGroup - row.global_start);
    const std::int64_t whole = (box_.row_length - column) / static_cast<std::int64_t>(kGroup);
    Element* const to = row.data + column;
    if (column < 0 || whole <= 0 || !is_aligned(to)) {
      write(generator, row, slot);
      return 1;
    }
    const unsigned count = ((whole < most ? static_cast<unsigned>(whole) : most) - 1) / kStep + 1;
    for (unsigned k = 0; k < count * kStep; k += kStep)
      store_whole(to + k * kGroup, Distribution::draw(generator, first + k));
    return count;
  }

 private:
  /// Whether the processor can store a group there in one instruction.
  static SHARDMESH_INLINE bool is_aligned([[maybe_unused]] const Element* to) {
#ifdef __CUDA_ARCH__
    return reinterpret_cast<std::uintptr_t>(to) % sizeof(Group) == 0;
#else
    return true;
#endif
  }

  static SHARDMESH_INLINE void store_whole(Element* to, const Group& values) {
#ifdef __CUDA_ARCH__
    using Short = std::conditional_t<sizeof(Group) == 4, std::uint32_t, std::uint16_t>;
    using Vector = std::conditional_t<sizeof(Group) == 16, uint4,
                                      std::conditional_t<sizeof(Group) == 8, uint2, Short>>;
    __stwb(reinterpret_cast<Vector*>(to), bits_as<Vector>(values));  // An assignment is split up.
#else
    std::memcpy(to, values.data(), sizeof(Group));
#endif
  }

  const GeneratedBox& box_;
  std::uint64_t rows_ = 1;
  std::uint64_t per_row_;
};

}  // namespace shardmesh::generation
