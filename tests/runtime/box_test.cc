// Random box ops against a slow reference: on the CPU back end, on the GPU kernel's own code run
// on the CPU, and on a GPU where there is one.

#include <gtest/gtest.h>

#include <set>

#include "shardmesh/core/wait.h"
#include "shardmesh/device/number.h"
#include "shardmesh/plan/crossing.h"
#include "shardmesh/runtime/buffer.h"
#include "shardmesh/runtime/caching_allocator.h"
#include "shardmesh/runtime/cuda/box_paths.h"
#include "shardmesh/runtime/gpu.h"
#include "shardmesh/tests/support/support.h"

namespace shardmesh::testing {
namespace {

/// Ops, and the one arena in which all their operands lie, with random bytes between them.
class Case {
 public:
  explicit Case(int seed) : random_(seed) {
    // The opaque dtypes, which come after this one, have no arithmetic.
    from_ = to_ = static_cast<DType>(random_.between(0, static_cast<int>(DType::kComplex128)));
    const std::int64_t kind = random_.between(0, 11);
    if (kind == 10) {
      add_sum_of_alike_sources();
    } else if (kind == 11) {
      from_ = any_float();
      to_ = any_float();
      add_one(1);
    } else if (kind == 0) {
      add_side_by_side();
    } else if (kind == 2 || kind == 3) {
      if (random_.one_in(3)) {
        from_ = any_float();
        to_ = any_float();
      }
      add_regridding();
    } else {
      if (is_float(from_) && random_.one_in(2) && kind > 5) to_ = any_float();
      add_one(kind == 1 ? 0 : kind > 6 ? random_.between(2, 4) : 1);
    }
    arena.resize(used_ / 16 + 2);
    auto* bytes = reinterpret_cast<unsigned char*>(arena.data());
    // With bit 6 clear in every byte, no float is large, infinite or NaN.
    for (std::size_t i = 0; i < arena.size() * 16; ++i) bytes[i] = (i * 2654435761U >> 13U) & 0xbfU;
  }

  std::vector<box::Vector> expected() const {
    std::vector<box::Vector> result = arena;
    for (const BoxOp& op : ops) {
      visit_dtype(op.from, [&](auto from) {
        for (std::int64_t i = 0, count = num_elements(op.extent); i < count; ++i) {
          apply<decltype(from)>(op, i, reinterpret_cast<char*>(result.data()));
        }
      });
    }
    return result;
  }

  std::vector<BoxOp> ops;
  std::vector<box::Vector> arena;

 private:
  template <class From>
  static void apply(const BoxOp& op, std::int64_t index, char* arena) {
    const auto element = [&](const Operand& operand) {
      char* at = arena + operand.address.offset;
      for (std::int64_t d = std::ssize(op.extent) - 1, rest = index; d >= 0;
           rest /= op.extent[d--]) {
        at += rest % op.extent[d] * operand.strides[d];
      }
      return at;
    };
    const auto read = [](const void* at) {
      From value;
      std::memcpy(&value, at, sizeof(value));
      return widen(value);
    };
    Wide<From> value = op.sources.empty() ? read(Identity::of(op.to, op.reduction, op.fill).bytes)
                                          : read(element(op.sources[0]));
    for (std::size_t s = 1; s < op.sources.size(); ++s) {
      visit_reduction(op.reduction, [&](auto step) {
        value = combine<decltype(step)::value>(value, read(element(op.sources[s])));
      });
    }
    if (op.reduction == Reduction::kAvg && op.sources.size() > 1) {
      value = average(value, op.sources.size());
    }
    const auto write = [&](auto to) {
      to = narrow<decltype(to)>(value);
      for (const Operand& sink : op.destinations) std::memcpy(element(sink), &to, sizeof(to));
    };
    if constexpr (kIsFloat<From>) {
      visit_float(op.to, write);
    } else {
      write(From{});
    }
  }

  DType any_float() {
    return static_cast<DType>(
        random_.between(static_cast<int>(DType::kFloat8E4M3FN), static_cast<int>(DType::kFloat64)));
  }

  /// A view with dimensions in any order, padded, stepped or reversed unless `tidy`.
  Operand view(const Dims& extent, DType dtype, bool tidy) {
    const std::int64_t size = size_of(dtype);
    Operand operand{{0, round_up(used_, 32) + 32}, Dims(extent.size())};
    if (!tidy)
      operand.address.offset += random_.between(0, 7) * (is_complex(dtype) ? size / 2 : size);
    Dims order = random_.permutation(std::ssize(extent));
    if (tidy || !random_.one_in(3)) std::sort(order.rbegin(), order.rend());
    std::int64_t stride = !tidy && random_.one_in(8) ? 2 * size : size;
    used_ = operand.address.offset;
    for (const std::int64_t d : order) {
      operand.strides[d] = stride;
      if (!tidy && random_.one_in(12)) {
        operand.address.offset += (extent[d] - 1) * stride;
        operand.strides[d] = -stride;
      }
      stride = stride * extent[d] + random_.between(0, 2) * (tidy ? 32 : size);
    }
    used_ += stride;
    return operand;
  }

  void add_one(std::int64_t num_sources) {
    const std::int64_t rank = random_.one_in(8) ? 6 : random_.between(1, 3);
    Dims extent(rank);
    for (std::int64_t& size : extent)
      size = random_.between(1, rank == 1 ? 9000 : rank == 2 ? 100 : 4);
    if (rank == 2 && random_.one_in(4))
      extent = {random_.between(1, 9), random_.between(100, 5000)};
    if (rank == 3) extent[random_.between(0, 2)] = extent[2] = random_.between(16, 70);
    const bool tidy = random_.one_in(3);
    if (tidy && random_.one_in(2)) extent.back() = round_up(extent.back(), 16);
    BoxOp op{.extent = extent, .from = from_, .to = to_};
    // The GPU fuses a complex product's multiplications and additions, so that rounds differently.
    const std::int64_t reduction = random_.between(0, is_complex(from_) ? 1 : 4);
    op.reduction = static_cast<Reduction>(num_sources == 0 ? 4 * random_.between(0, 1) : reduction);
    if (num_sources == 0 && random_.one_in(2)) op.fill = Number(1).pattern("", to_);
    while (std::ssize(op.sources) < num_sources) op.sources.push_back(view(extent, from_, tidy));
    for (auto n = random_.between(1, 3); n > 0; --n)
      op.destinations.push_back(view(extent, to_, tidy));
    ops.push_back(op);
  }

  /// Common floats, in sources with equal strides and rows that may have ragged ends.
  void add_sum_of_alike_sources() {
    const std::array dtypes = {DType::kFloat16, DType::kBFloat16, DType::kFloat32};
    from_ = dtypes.at(random_.between(0, 2));
    to_ = dtypes.at(random_.between(0, 2));
    const std::int64_t rows = random_.between(1, 12);
    const Dims extent = {random_.between(1, 2), rows, 16 * random_.between(1, 300 / rows)};
    BoxOp op{.extent = extent, .from = from_, .to = to_};
    op.reduction = random_.one_in(2) ? Reduction::kSum : Reduction::kAvg;
    op.sources = {view(extent, from_, true)};
    for (auto n = random_.between(1, 8); n > 0; --n) {
      op.sources.push_back({{0, round_up(used_, 32)}, op.sources[0].strides});
      used_ = round_up(used_, 32) + extent[0] * op.sources[0].strides[0];
    }
    for (auto n = random_.between(1, 3); n > 0; --n)
      op.destinations.push_back(view(extent, to_, true));
    if (random_.one_in(3)) op.narrow(2, {random_.between(0, 7), extent[2] - random_.between(0, 7)});
    ops.push_back(op);
  }

  /// Narrow columns of one matrix, to or from matrices of their own.
  void add_side_by_side() {
    const std::int64_t width =
        random_.one_in(2) ? random_.between(1, 4) * 16 / size_of(from_) : random_.between(1, 12);
    const std::int64_t strands = random_.one_in(6) ? 70 : random_.between(2, 9);
    const Dims extent = {random_.between(1, 2), random_.between(2, 2400 / strands), width};
    const Operand wide = view({extent[0], extent[1], width * strands}, from_, true);
    const bool splits = random_.one_in(2);
    for (std::int64_t s = 0; s < strands; ++s) {
      BoxOp op{extent, {wide}, {{{0, round_up(used_, 16)}, dense_strides(extent)}}, from_, to_};
      for (std::int64_t& stride : op.destinations[0].strides) stride *= size_of(from_);
      used_ = op.destinations[0].address.offset + num_elements(extent) * size_of(from_);
      op.sources[0].address.offset += s * width * size_of(from_);
      if (!splits) std::swap(op.sources, op.destinations);
      ops.push_back(op);
    }
  }

  /// A tensor whose inner dimensions are cut one way in the sources and another way in the
  /// destinations, some of which have replicas. Each pair of shards that meet makes an op.
  void add_regridding() {
    Dims shape = {random_.between(1, 3), random_.between(8, 90), random_.between(1, 9),
                  random_.between(1, random_.one_in(4) ? 200 : 20)};
    struct Shard {
      Range middle, inner;
      std::vector<Operand> copies;
    };
    const auto cut = [&](std::int64_t copies, DType dtype) {
      const bool flipped = random_.one_in(5);
      const std::int64_t chunks[] = {ceil_div(shape[2], random_.between(1, 3)),  // NOLINT
                                     ceil_div(shape[3], random_.between(1, 5))};
      const std::int64_t padding = random_.one_in(4) ? random_.between(1, 3) : 0;
      std::vector<Shard> shards;
      for (std::int64_t m = 0; m < shape[2]; m += chunks[0]) {
        for (std::int64_t i = 0; i < shape[3]; i += chunks[1]) {
          Shard shard{{m, std::min(m + chunks[0], shape[2])},
                      {i, std::min(i + chunks[1], shape[3])}};
          const Dims whole = {shape[0], shape[1] + padding, shard.middle.size(),
                              shard.inner.size() + padding / 3};
          for (std::int64_t copy = 0; copy < copies; ++copy) {
            const std::int64_t size = size_of(dtype);
            Operand operand{{0, round_up(used_, 16) + padding * copy * size}, dense_strides(whole)};
            for (std::int64_t& stride : operand.strides) stride *= size;
            used_ = operand.address.offset + num_elements(whole) * size;
            if (flipped) {
              operand.address.offset += (shard.inner.size() - 1) * size;
              operand.strides[3] = -size;
            }
            shard.copies.push_back(operand);
          }
          shards.push_back(shard);
        }
      }
      return shards;
    };
    const std::vector<Shard> sources = cut(1, from_);
    for (const Shard& to : cut(random_.between(1, 2), to_)) {
      for (const Shard& from : sources) {
        const Range middle = intersect(from.middle, to.middle);
        const Range inner = intersect(from.inner, to.inner);
        if (middle.empty() || inner.empty()) continue;
        const auto part = [&](Shard shard) {
          for (Operand& operand : shard.copies) {
            operand.address.offset += (middle.start - shard.middle.start) * operand.strides[2] +
                                      (inner.start - shard.inner.start) * operand.strides[3];
          }
          return shard.copies;
        };
        ops.push_back(
            {{shape[0], shape[1], middle.size(), inner.size()}, part(from), part(to), from_, to_});
      }
    }
  }

  Random random_;
  DType from_;
  DType to_;
  std::int64_t used_ = 0;
};

/// `run` changes the case's arena as its ops say.
void check_random_cases(const std::function<void(Case&)>& run) {
  for (int seed = 0; seed < 720; ++seed) {
    Case drawn(seed);
    const std::vector<box::Vector> expected = drawn.expected();
    run(drawn);
    ASSERT_EQ(std::memcmp(drawn.arena.data(), expected.data(), expected.size() * 16), 0)
        << "seed " << seed << ", " << name(drawn.ops[0].from) << to_string(drawn.ops[0].extent);
  }
}

TEST(BoxTest, CpuMatchesTheReference) {
  check_random_cases([](Case& drawn) {
    const std::vector<void*> bases = {drawn.arena.data()};
    backend(Memory::host()).compile(drawn.ops, bases, Pointers::kFixed)->run(bases, nullptr);
  });
}

/// Makes the trips on the CPU. Both ends of every op lie in `memory`, whose base is 1.
void make_trips(std::vector<Trip> trips, Bound bound, std::int64_t berth_bytes, void* memory) {
  const bool up = bound == Bound::kForGpu;
  for (Trip& trip : trips) {
    ASSERT_LE(trip.bytes, berth_bytes);
    std::array berths = {std::vector<char>(trip.bytes), std::vector<char>(trip.bytes)};
    const std::array<void*, 2> host = {berths[0].data(), memory};
    const std::array<void*, 2> gpu = {berths[1].data(), memory};
    const auto run = [](std::vector<BoxOp>& ops, std::span<void* const> bases) {
      backend(Memory::host()).compile(std::move(ops), bases, Pointers::kFixed)->run(bases, nullptr);
    };
    up ? run(trip.on_host, host) : run(trip.on_gpu, gpu);
    for (const Trip::Run& bytes : trip.runs) {
      char* const here = static_cast<char*>(host.at(bytes.host.base)) + bytes.host.offset;
      char* const there = static_cast<char*>(gpu.at(bytes.gpu.base)) + bytes.gpu.offset;
      std::memcpy(up ? there : here, up ? here : there, bytes.bytes);
    }
    up ? run(trip.on_gpu, gpu) : run(trip.on_host, host);
  }
}

TEST(BoxTest, TripsAcrossTheBusMatchTheReference) {
  int turn = 0;
  for (const Bound bound : {Bound::kForGpu, Bound::kForHost}) {
    check_random_cases([&](Case& drawn) {
      if (drawn.ops[0].sources.empty()) {  // A fill crosses nothing.
        drawn.arena = drawn.expected();
        return;
      }
      for (BoxOp& op : drawn.ops) op.for_each_operand([](Operand& o) { o.address.base = 1; });
      const std::int64_t berth_bytes = 256 << (turn++ % 4 * 4);
      make_trips(cut_into_trips(drawn.ops, bound, berth_bytes), bound, berth_bytes,
                 drawn.arena.data());
    });
  }
}

struct SerialBlock {
  template <class Step>
  void each(Step step) const {
    for (std::uint32_t thread = 0; thread < box::kThreads; ++thread) step(thread);
  }
  void sync() const {}
};

TEST(BoxTest, KernelCodeMatchesTheReferenceOnEveryPath) {
  std::set<box::Path> paths;
  int woven_casts = 0;
  check_random_cases([&](Case& drawn) {
    const std::vector<void*> bases = {drawn.arena.data()};
    const box::Table table = box::make_table(drawn.ops, bases);
    for (const box::Job& job : table.jobs) {
      paths.insert(job.path);
      woven_casts += job.path == box::Path::kWoven && job.from != job.to ? 1 : 0;
    }
    const box::Launch launch{table.grid,
                             table.strips.data(),
                             table.jobs.data(),
                             table.views.data(),
                             table.columns.data(),
                             nullptr,
                             {static_cast<char*>(bases[0])}};
    ASSERT_LE(table.shared_bytes, box::kSharedBytes);
    // No larger than the table asks, so that a sanitizer sees any access past it.
    std::vector<box::Vector> shared(table.shared_bytes / sizeof(box::Vector));
    for (std::uint32_t block = 0; block < table.grid.num_blocks(); ++block) {
      box::run_tile(SerialBlock{}, box::work_of(launch, block),
                    reinterpret_cast<char*>(shared.data()));
    }
  });
  EXPECT_EQ(paths.size(), static_cast<std::size_t>(box::Path::kWovenVectors) + 1)
      << ::testing::PrintToString(paths);
  EXPECT_GT(woven_casts, 10);
}

TEST(BoxTest, GpuMatchesTheReference) {
  if (gpu_support().num_gpus == 0) GTEST_SKIP() << gpu_support().problem;
  Backend& gpu = backend(Memory::gpu(0));
  const QueuePtr queue = gpu.queue({});
  const auto allocator = std::make_shared<CachingAllocator>();
  check_random_cases([&](Case& drawn) {
    const std::int64_t bytes = std::ssize(drawn.arena) * 16;
    const Buffer arena(Memory::gpu(0), bytes, allocator, queue);
    const std::vector<void*> bases = {arena.data()};
    gpu.copy(arena.data(), drawn.arena.data(), bytes, queue);
    gpu.compile(drawn.ops, bases, Pointers::kSameAlignment)->run(bases, queue);
    gpu.copy(drawn.arena.data(), arena.data(), bytes, queue);
    const auto end = queue->marker();
    wait_until([&] { return end->reached(); });
  });
}

TEST(BoxTest, DivisorIsExactUpToTwoToThe31) {
  for (const std::uint32_t value : {1U, 2U, 3U, 7U, 65U, 4099U, 1U << 20U, (1U << 30U) + 1}) {
    for (const std::uint32_t n :
         {0U, value - 1, value, 0x7fffffffU / value * value - 1, 0x7fffffffU}) {
      EXPECT_EQ(box::Divisor::of(value).divide(n), n / value) << n << " / " << value;
    }
  }
}

}  // namespace
}  // namespace shardmesh::testing
