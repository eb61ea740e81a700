// What the runtime asks of the driver, which here is a fake over host memory.

#include "shardmesh/kernels/call/runtime.h"

#include <gtest/gtest.h>

#include <cstring>
#include <map>

#include "shardmesh/tests/support/support.h"

namespace shardmesh::kernels {
namespace {

template <class T>
T argument(void** arguments, int index) {
  T value;
  std::memcpy(static_cast<void*>(&value), arguments[index], sizeof(value));
  return value;
}

class FakeDriver final : public Driver {
 public:
  struct Loaded final : Function {
    explicit Loaded(FakeDriver& owner) : owner(owner) { ++owner.loaded; }
    ~Loaded() override { --owner.loaded; }
    void pin() override { ++owner.pins; }
    FakeDriver& owner;
  };

  const GpuFacts& facts() const override { return gpu; }
  std::unique_ptr<Function> load(const std::string& /*image*/, const std::string& entry) override {
    auto function = std::make_unique<Loaded>(*this);
    function->max_threads = 512;
    function->parameter_bytes = signature;
    loads += entry;
    return function;
  }
  void launch(Function& /*function*/, const Geometry& geometry, void** arguments,
              Stream /*stream*/) override {
    launches.push_back(geometry);
    clock += seconds_by_threads[geometry.threads];
    kernel(arguments);
  }
  void encode(const TiledView& view, TensorMap& map) override {
    views.push_back(view);
    map.opaque[0] = views.size();
  }
  void* allocate(std::uint64_t bytes, Stream /*stream*/) override {
    std::vector<char> block(bytes, 'x');
    char* data = block.data();
    blocks[data] = std::move(block);
    return data;
  }
  void free(void* block, Stream /*stream*/) noexcept override {
    blocks.erase(static_cast<char*>(block));
  }
  void zero(void* data, std::uint64_t bytes, Stream /*stream*/) override {
    std::memset(data, 0, bytes);
  }
  void copy(void* to, const void* from, std::uint64_t bytes, Stream /*stream*/) override {
    std::memcpy(to, from, bytes);
  }
  bool capturing(Stream /*stream*/) override { return captures; }
  double time(const std::function<void()>& work, Stream /*stream*/) override {
    clock = 0;
    work();
    return clock;
  }

  GpuFacts gpu{0, "Fake", 90, 4, 100000};
  std::optional<std::vector<std::size_t>> signature;
  std::function<void(void**)> kernel = [](void**) {};
  std::map<std::uint32_t, double> seconds_by_threads;
  bool captures = false;

  std::string loads;
  int loaded = 0;
  int pins = 0;
  double clock = 0;
  std::vector<Geometry> launches;
  std::vector<TiledView> views;
  std::map<char*, std::vector<char>> blocks;
};

KernelCall call_of(std::vector<Parameter> parameters, const std::string& entry = "k") {
  return {{Code({entry, ".version 8.0"})}, {1, 1, 1}, std::move(parameters)};
}

class RuntimeTest : public ::testing::Test {
 protected:
  Site site() { return {&driver_, buffers_, {}}; }
  void launch(const AnyCall& call) { runtime_.run(runtime_.prepare(call, site())); }

  /// Each launch adds 1 to the first element. Of 1, 2, 4 and 8 warps, 2 and 4 are the fastest.
  AutotunedCall counting_call() {
    driver_.seconds_by_threads = {{32, 0.004}, {64, 0.002}, {128, 0.002}, {256, 0.003}};
    driver_.kernel = [](void** arguments) { ++*argument<int*>(arguments, 0); };
    AutotunedCall call{"count", {}, {{0, 1, sizeof(int)}}};
    for (const std::uint32_t warps : {1, 2, 4, 8}) {
      call.configs.push_back({call_of({ArrayParameter{}})});
      call.configs.back().call.kernel.num_warps = warps;
    }
    return call;
  }

  FakeDriver driver_;
  Runtime runtime_{2};
  alignas(32) std::array<int, 64> memory_ = {7, 7, 7};
  std::vector<BufferRef> buffers_ = {{memory_.data(), 128}, {memory_.data() + 33, 8}};
};

TEST_F(RuntimeTest, PassesBuffersAndScalarsInOrderThenTwoNullPointers) {
  driver_.signature = {{8, 1, 4, 8, 8, 8, 8}};
  driver_.kernel = [&](void** arguments) {
    EXPECT_EQ(argument<void*>(arguments, 0), memory_.data());
    EXPECT_TRUE(argument<bool>(arguments, 1));
    EXPECT_EQ(argument<float>(arguments, 2), 0.5F);
    EXPECT_EQ(argument<void*>(arguments, 3), memory_.data() + 33);
    EXPECT_EQ(argument<std::int64_t>(arguments, 4), -3);
    EXPECT_EQ(argument<void*>(arguments, 5), nullptr);
    EXPECT_EQ(argument<void*>(arguments, 6), nullptr);
  };
  launch(call_of({ArrayParameter{8, 16}, true, 0.5F, ArrayParameter{}, std::int64_t{-3}}));
  EXPECT_EQ(driver_.launches.size(), 1U);
  EXPECT_EQ(Dims(memory_.begin(), memory_.begin() + 3), (Dims{0, 0, 7}));
}

TEST_F(RuntimeTest, ClustersMultiplyTheGridAndTheScratch) {
  KernelCall call = call_of({});
  call.grid = {3, 5, 1};
  call.kernel = {call.kernel.code, 8, 2, 60000, 100, 4096};
  driver_.kernel = [&](void** arguments) {
    const auto scratch = argument<std::uintptr_t>(arguments, 0);
    const auto& [start, block] = *driver_.blocks.begin();
    EXPECT_EQ(scratch % 4096, 0U);
    EXPECT_GE(scratch, reinterpret_cast<std::uintptr_t>(start));
    EXPECT_LE(scratch + 3000, reinterpret_cast<std::uintptr_t>(start + block.size()));
  };
  launch(call);
  const Geometry& geometry = driver_.launches.at(0);
  EXPECT_EQ(Dims(geometry.blocks.begin(), geometry.blocks.end()), (Dims{6, 5, 1}));
  EXPECT_EQ((Dims{geometry.threads, geometry.cluster, geometry.shared_bytes}),
            (Dims{256, 2, 60000}));
  EXPECT_TRUE(driver_.blocks.empty());
}

TEST_F(RuntimeTest, AnEmptyGridClearsButLoadsAndLaunchesNothing) {
  KernelCall call = call_of({ArrayParameter{4}, TmaParameter{7, 0, {0}, {1}, {4}}});
  call.grid[1] = 0;
  launch(call);
  EXPECT_EQ(memory_[0], 0);
  EXPECT_TRUE(driver_.loads.empty() && driver_.launches.empty() && driver_.views.empty());
}

TEST_F(RuntimeTest, ATensorMapIsReversedInBytesAndPassedByValue) {
  driver_.kernel = [](void** arguments) { EXPECT_EQ(argument<std::uint64_t>(arguments, 0), 1U); };
  launch(call_of({TmaParameter{9, 1, {2, 3, 7}, {32, 8, 1}, {1, 2, 16}, 1}}));
  const TiledView& view = driver_.views.at(0);
  EXPECT_EQ(view.base, memory_.data());
  EXPECT_EQ((Dims{view.elem_type, view.swizzle, view.oob_fill, view.rank}), (Dims{9, 1, 1, 3}));
  EXPECT_EQ(Dims(view.extents.begin(), view.extents.begin() + 3), (Dims{7, 3, 2}));
  EXPECT_EQ(Dims(view.byte_strides.begin(), view.byte_strides.begin() + 2), (Dims{16, 64}));
  EXPECT_EQ(Dims(view.box.begin(), view.box.begin() + 3), (Dims{16, 2, 1}));
}

TEST_F(RuntimeTest, ADescriptorThatCannotWorkIsRefused) {
  const std::vector<std::pair<TmaParameter, const char*>> cases = {
      {{7, 0, {9, 4}, {4, 1}, {1, 4}}, "it spans 144 bytes, but its buffer has 128"},
      {{7, 0, {2, 4}, {4, 2}, {1, 4}}, "innermost stride must be 1"},
      {{7, 0, {2, 4}, {5, 1}, {1, 4}}, "outer stride must be a multiple of 16"},
      {{7, 0, {2, 4}, {1}, {1, 4}}, "equally long"},
      {{7, 0, {}, {}, {}}, "rank must be 1 to 5"},
      {{7, 0, {0}, {1}, {4}}, "each extent"},
      {{7, 0, {4}, {1}, {512}}, "each block extent"},
      {{7, 0, {4}, {1}, {3}}, "row of the block must be a multiple"},
      {{7, 1, {4}, {1}, {16}}, "no wider than the swizzle"},
      {{3, 0, {4}, {1}, {4}, 1}, "only floats"},
      {{13, 0, {33}, {1}, {32}}, "even innermost extent"},
      {{14, 0, {64}, {1}, {128}}, "block extent of 128, which divides"},
      {{15, 0, {128}, {1}, {64}}, "block extent of 128, which divides"},
      {{14, 2, {128}, {1}, {128}}, "swizzle of 0 or 3"},
      {{14, 0, {1, 128}, {160, 1}, {1, 128}}, "32 if padded"},
      {{15, 0, {2, 128}, {128, 1}, {1, 128}}, "it spans 192 bytes"},
      {{16, 0, {4}, {1}, {4}}, "elem_type"}};
  for (const auto& each : cases) EXPECT_REFUSED(launch(call_of({each.first})), each.second);
  const TmaParameter good{7, 0, {2}, {1}, {4}};
  EXPECT_REFUSED(launch(call_of({good, good})), "aligned to 16 bytes");
  buffers_[1] = {memory_.data() + 4, 128};
  EXPECT_REFUSED(launch(call_of({good, TmaParameter{14, 0, {128}, {1}, {128}}})),
                 "aligned to 32 bytes");
  driver_.gpu.compute_capability = 80;
  EXPECT_REFUSED(launch(call_of({good})), "need compute capability 90");
}

TEST_F(RuntimeTest, ABadCallIsRefusedBeforeAnythingIsCleared) {
  const ArrayParameter clear{4};
  EXPECT_REFUSED(launch(call_of({clear, clear, clear})), "takes 3 buffers, but 2 are given");
  EXPECT_REFUSED(launch(call_of({clear, ArrayParameter{9}})), "clears 9 bytes");
  EXPECT_REFUSED(launch(call_of({clear, true, ArrayParameter{0, 16}})), "parameter 2 (");
  const auto changed = [&](const std::function<void(KernelCall&)>& change) {
    KernelCall call = call_of({clear});
    change(call);
    launch(call);
  };
  EXPECT_REFUSED(changed([](auto& c) { c.kernel.shared_mem_bytes = 100001; }), "shared memory");
  EXPECT_REFUSED(changed([](auto& c) { c.kernel.num_warps = 32; }), "1024 threads");
  EXPECT_REFUSED(changed([](auto& c) { c.kernel.num_ctas = 0; }), "num_ctas is 0");
  EXPECT_REFUSED(changed([](auto& c) { c.grid[2] = 65536; }), "past CUDA's limit");
  const auto huge = [](KernelCall& c) {
    c.grid = {INT32_MAX, 65535, 65535};
    c.kernel.global_scratch_size = 64;
  };
  EXPECT_REFUSED(changed(huge), "overflows");
  const Code cut({.entry = "k", .cubin = "\177ELF"});
  EXPECT_REFUSED(changed([&](auto& c) { c.kernel.code = cut; }), "cut short");
  EXPECT_EQ(memory_[0], 7);
}

TEST_F(RuntimeTest, ParametersMustBeTheEntrys) {
  driver_.signature = {{8, 4, 8}};
  EXPECT_REFUSED(launch(call_of({ArrayParameter{}})), "(8, 4, 8) bytes, but the call gives (8)");
  EXPECT_REFUSED(launch(call_of({ArrayParameter{}, 1.0})), "the call gives (8, 8)");
  KernelCall call = call_of({ArrayParameter{}, 1});
  launch(call);
  call.kernel.takes_scratch = false;
  EXPECT_REFUSED(launch(call), "the call gives (8, 4);");
}

TEST_F(RuntimeTest, TheModuleUsedLongestAgoIsUnloaded) {
  for (const char* entry : {"a", "b", "a", "c", "a", "b"}) launch(call_of({}, entry));
  EXPECT_EQ(driver_.loads, "abcb");
  EXPECT_EQ(driver_.loaded, 2);
}

TEST_F(RuntimeTest, ACapturePinsItsCodeAndUnloadsNone) {
  driver_.captures = true;
  for (const char* entry : {"a", "b", "c"}) launch(call_of({}, entry));
  EXPECT_EQ(driver_.pins, 3);
  EXPECT_EQ(driver_.loaded, 3);
  EXPECT_REFUSED(launch(counting_call()), "cannot be tuned while its stream is capturing");
}

TEST_F(RuntimeTest, TuningKeepsTheFirstOfTheFastestForEachModelOfGpu) {
  const AutotunedCall call = counting_call();
  launch(call);
  // For each of four: a warm-up and one launch, then a warm-up and the five that fill 10 ms.
  EXPECT_EQ(driver_.launches.size(), 4U * 8 + 1);
  EXPECT_EQ(driver_.launches.back().threads, 64U);
  launch(call);
  EXPECT_EQ(driver_.launches.size(), 4U * 8 + 2);
  driver_.gpu.name = "Other";
  driver_.seconds_by_threads[256] = 0.001;
  launch(call);
  EXPECT_EQ(driver_.launches.back().threads, 256U);
  EXPECT_EQ(memory_[0], 7 + 3);
}

TEST_F(RuntimeTest, TuningDropsCandidatesThatDoNotFit) {
  AutotunedCall call = counting_call();
  call.configs[1].call.kernel.shared_mem_bytes = 100001;
  call.configs[2].call.kernel.num_warps = 32;
  launch(call);
  EXPECT_EQ(driver_.launches.back().threads, 256U);
  call.configs = {call.configs[1], call.configs[2]};
  EXPECT_REFUSED(launch(call), "No launchable configs");
}

TEST_F(RuntimeTest, AFailureWhileTuningRestoresTheInputAndIsNotRemembered) {
  const AutotunedCall call = counting_call();
  driver_.kernel = [](void** arguments) {
    if (++*argument<int*>(arguments, 0) == 12) throw DeviceError("the fifth launch failed");
  };
  EXPECT_EQ(testing::error_of<DeviceError>([&] { launch(call); }), "the fifth launch failed");
  EXPECT_EQ(memory_[0], 7);
  launch(counting_call());
  EXPECT_EQ(memory_[0], 8);
}

TEST_F(RuntimeTest, AnAliasMustLieInItsBuffer) {
  AutotunedCall call = counting_call();
  call.aliases = {{2, 0, 4}};
  EXPECT_REFUSED(launch(call), "names buffer 2, but 2 are given");
  call.aliases = {{1, 0, 9}};
  EXPECT_REFUSED(launch(call), "covers 9 bytes of buffer 1, which has 8");
}

TEST_F(RuntimeTest, WarmingUpTunesWithoutTouchingTheBuffers) {
  AutotunedCall call = counting_call();
  call.aliases.clear();
  runtime_.warm_up(call, site());
  EXPECT_EQ(memory_[0], 7);
  EXPECT_TRUE(driver_.blocks.empty());
  driver_.captures = true;
  launch(call);
  EXPECT_EQ(memory_[0], 8);
  EXPECT_EQ(driver_.launches.back().threads, 64U);
}

}  // namespace
}  // namespace shardmesh::kernels
