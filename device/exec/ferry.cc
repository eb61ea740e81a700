#include "shardmesh/device/exec/ferry.h"

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <utility>

#include "shardmesh/device/exec/berth.h"
#include "shardmesh/plan/schedule.h"
#include "shardmesh/runtime/cpu/cpu_backend.h"
#include "shardmesh/runtime/cpu/thread_pool.h"
#include "shardmesh/runtime/host_blocks.h"

namespace shardmesh {
namespace {

/// Small enough that the berths stay in the processor's cache, where the GPU finds them. The host's
/// memory could not serve both its threads and the bus at full speed.
constexpr std::int64_t kLargestUpload = std::int64_t{8} << 20;
constexpr std::int64_t kLargestDownload = std::int64_t{16} << 20;
constexpr std::size_t kHostBerths = 3;
/// Trips take turns on two streams, so that one's kernel overlaps the other's copy.
constexpr std::size_t kGpuBerths = 2;

/// A copy to or from pageable memory blocks until its stream gets there, past any deadline. So the
/// work before it is waited for first.
void drain(const Session& session, const Queues& queues) {
  queues.mark();
  queues.await_mark(session);
}

BoxOp flat_copy(Address to, Address from, std::int64_t bytes) {
  return {{bytes}, {{from, {1}}}, {{to, {1}}}};
}

}  // namespace

Ferry::Ferry(std::vector<BoxOp> ops, Bound bound, Memory gpu, std::int64_t max_scratch)
    : bound_(bound), gpu_(gpu) {
  // The first trip and the last overlap nothing, so a small load takes small ones.
  constexpr std::int64_t kFewestTrips = 8;
  std::int64_t bytes = 0;
  for (const BoxOp& op : ops) bytes += num_elements(op.extent) * size_of(op.to);
  const auto most = static_cast<std::uint64_t>(
      std::min({bound == Bound::kForGpu ? kLargestUpload : kLargestDownload,
                std::max(bytes / kFewestTrips, kLeastBytes),
                max_scratch / static_cast<std::int64_t>(kGpuBerths)}));
  berth_bytes_ = static_cast<std::int64_t>(std::bit_floor(most));
  for (Trip& trip : cut_into_trips(std::move(ops), bound, berth_bytes_)) {
    const auto start = static_cast<std::int64_t>(sailings_.size() % kGpuBerths) * berth_bytes_;
    const auto shift = [&](Address& address) {
      if (address.base == kScratchBase) address.offset += start;
    };
    for (BoxOp& op : trip.on_gpu) op.for_each_operand([&](Operand& o) { shift(o.address); });
    for (Trip::Run& run : trip.runs) {
      shift(run.gpu);
      bytes_carried_ += run.bytes;
    }
    num_copies_ += std::ssize(trip.runs);
    if (!trip.on_gpu.empty()) {
      ++num_launches_;
      scratch_bytes_ = std::max(scratch_bytes_, start + trip.bytes);
    }
    sailings_.push_back({std::move(trip)});
  }
}

std::int64_t Ferry::host_bytes() const {
  std::int64_t bytes = 0;
  for (const Sailing& sailing : sailings_) {
    for (const Program* program : {sailing.on_host.get(), sailing.pageable.get()})
      bytes += program != nullptr ? program->host_bytes() : 0;
  }
  return bytes;
}

void Ferry::compile(std::span<void* const> bases, Pointers pointers) {
  const bool up = bound_ == Bound::kForGpu;
  // What lands in a berth stays in the cache, and what lands in a large tensor passes it by.
  const std::int64_t whole = up ? 0 : bytes_carried_;
  for (Sailing& sailing : sailings_) {
    Trip& trip = sailing.trip;
    std::vector<BoxOp> copies;
    for (const Trip::Run& run : trip.runs) {
      if (run.host.base == kScratchBase) continue;
      const Address berth{kScratchBase, run.place};
      copies.push_back(flat_copy(up ? berth : run.host, up ? run.host : berth, run.bytes));
    }
    if (!copies.empty()) sailing.pageable = compile_part(std::move(copies), whole);
    if (!trip.on_host.empty()) sailing.on_host = compile_part(std::move(trip.on_host), whole);
    if (!trip.on_gpu.empty())
      sailing.on_gpu = backend(gpu_).compile(std::move(trip.on_gpu), bases, pointers);
  }
}

/// One run.
class Ferry::Voyage {
 public:
  Voyage(const Ferry& ferry, const Session& session, std::span<void* const> bases)
      : ferry_(ferry), bases_(bases), host_bases_(bases.begin(), bases.end()) {
    for (std::size_t b = 0; b < kHostBerths; ++b) stays_.emplace_back(session, ferry.gpu_.ordinal);
  }

  /// Does what trip `t` can before its copies end, and queues those.
  void depart(std::size_t t, const QueuePtr& queue) {
    const Sailing& sailing = ferry_.sailings_[t];
    Stay& stay = stays_[t % kHostBerths];
    stay.is_direct = std::ranges::all_of(sailing.trip.runs, [&](const Trip::Run& run) {
      return run.host.base == kScratchBase ||
             is_pinned(ferry_.gpu_.ordinal, pointer(run.host), run.bytes);
    });
    const bool berths = sailing.on_host || !stay.is_direct;
    stay.room = berths ? stay.berth.reserve(ferry_.berth_bytes_) : nullptr;
    if (berths) queue_copy();
    const bool up = ferry_.bound_ == Bound::kForGpu;
    if (up) work_on_host(t);
    if (!up && sailing.on_gpu) sailing.on_gpu->run(bases_, queue);
    if (berths) stay.berth.use(queue);
    for (const Trip::Run& run : sailing.trip.runs) {
      char* const gpu = pointer(run.gpu);
      char* const host = stay.is_direct && run.host.base != kScratchBase ? pointer(run.host)
                                                                         : stay.room + run.place;
      add_copy({up ? gpu : host, up ? host : gpu, run.bytes, {run.host.base, run.gpu.base}, queue});
    }
    if (berths || sailing.on_gpu || t + 1 == ferry_.sailings_.size()) queue_copy();
    stay.berth.seal();
    if (up && sailing.on_gpu) sailing.on_gpu->run(bases_, queue);
  }

  /// Once the berth of trip `t` is free of the GPU.
  void work_on_host(std::size_t t) {
    const Sailing& sailing = ferry_.sailings_[t];
    Stay& stay = stays_[t % kHostBerths];
    stay.berth.wait();
    host_bases_[kScratchBase] = stay.room;
    if (sailing.on_host) sailing.on_host->run(host_bases_, nullptr);
    if (!stay.is_direct) sailing.pageable->run(host_bases_, nullptr);
  }

 private:
  struct Stay {
    Stay(const Session& session, int gpu) : berth(session, gpu) {}

    Berth berth;
    char* room = nullptr;
    bool is_direct = false;  // Whether the runs in the host's tensors need no berth.
  };

  struct Copy {
    char* to = nullptr;
    const char* from = nullptr;
    std::int64_t bytes = 0;
    std::pair<std::int32_t, std::int32_t> bases;  // A copy cannot span two allocations.
    QueuePtr queue;
  };

  /// Trips that need no berth join their copies, since the bus idles between two.
  void add_copy(Copy copy) {
    if (copy.to == held_.to + held_.bytes && copy.from == held_.from + held_.bytes &&
        copy.bases == held_.bases && copy.queue == held_.queue) {
      held_.bytes += copy.bytes;
      return;
    }
    queue_copy();
    held_ = std::move(copy);
  }

  void queue_copy() {
    const Copy copy = std::exchange(held_, {});
    if (copy.bytes > 0) backend(ferry_.gpu_).copy(copy.to, copy.from, copy.bytes, copy.queue);
  }

  char* pointer(Address address) const {
    return static_cast<char*>(bases_[address.base]) + address.offset;
  }

  const Ferry& ferry_;
  std::span<void* const> bases_;
  std::vector<void*> host_bases_;
  std::deque<Stay> stays_;
  Copy held_;
};

void Ferry::run(const Session& session, std::span<void* const> bases, const Queues& queues) const {
  drain(session, queues);
  const CpuSeries series;
  Voyage voyage(*this, session, bases);
  const bool unloads = bound_ == Bound::kForHost;
  queues.with_second_lane(num_launches_ > 1, [&](const Queues& second) {
    for (std::size_t t = 0; t < sailings_.size() + kHostBerths; ++t) {
      if (unloads && t >= kHostBerths) voyage.work_on_host(t - kHostBerths);
      if (t < sailings_.size()) voyage.depart(t, (t % kGpuBerths == 1 ? second : queues)[gpu_]);
    }
  });
  drain(session, queues);
}

void copy_across_bus(const Session& session, std::span<const BusCopy> copies,
                     const Queues& queues) {
  if (copies.empty()) return;
  drain(session, queues);
  for (const BusCopy& copy : copies) {
    if (copy.bytes < Ferry::kLeastBytes) {
      backend(copy.gpu).copy(copy.to, copy.from, copy.bytes, queues[copy.gpu]);
      continue;
    }
    const std::array<void*, 3> bases = {nullptr, copy.to, const_cast<void*>(copy.from)};
    Ferry ferry({flat_copy({1, 0}, {2, 0}, copy.bytes)}, copy.bound, copy.gpu, INT64_MAX);
    ferry.compile(bases, Pointers::kFixed);
    ferry.run(session, bases, queues);
  }
  drain(session, queues);
}

}  // namespace shardmesh
