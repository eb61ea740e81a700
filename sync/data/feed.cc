#include "shardmesh/sync/data/feed.h"

#include <array>

#include "shardmesh/collectives/direct/locality.h"
#include "shardmesh/collectives/nccl/nccl_job.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/sync/problem.h"

namespace shardmesh::sync {

wire::Route choose_route(const wire::Shelf& from, const wire::Shelf& to) {
  const wire::Place& there = from.address().place();
  const wire::Place& here = to.address().place();
  const bool are_gpus = !from.gpu_uuid().empty() && !to.gpu_uuid().empty();
  const bool share_gpu = from.gpu_uuid() == to.gpu_uuid() && there.nccl_host() == here.nccl_host();
  if (are_gpus && !share_gpu && from.has_nccl() && to.has_nccl()) return wire::NCCL;
  if (!are_neighbours(there, here)) return wire::TCP;
  // CUDA does not let a process map its own memory.
  const bool can_map = there.gpu_container() == here.gpu_container() && there.pid() != here.pid();
  return are_gpus && share_gpu && can_map ? wire::CUDA_IPC : wire::SHARED_MEMORY;
}

std::string_view name(wire::Route route) {
  constexpr std::array kNames = {"tcp", "shared_memory", "nccl", "cuda_ipc"};
  return kNames.at(route);
}

wire::FromSource await_answer(const Line& line, const Patience& patience,
                              const std::function<void(const wire::FromSource&)>& hear) {
  for (;; patience()) {
    auto answer = line.receive<wire::FromSource>(patience);
    if (answer.has_problem()) raise("", answer.problem());
    hear(answer);
    if (!answer.interim()) return answer;
  }
}

Feed::Feed(const wire::Shelf& shelf, const wire::Shelf& own, Porter& porter,
           const Patience& patience)
    : line_(Line::dial(shelf.address(), own.address().place(), patience)),
      ordinal_(shelf.gpu_uuid().empty() ? -1 : shelf.ordinal()),
      route_(choose_route(shelf, own)),
      porter_(porter) {
  if (route_ == wire::CUDA_IPC) borrower_.emplace(porter.memory().ordinal);
  if (route_ != wire::NCCL) return;
  wire::ToSource request;
  request.mutable_connect()->set_ordinal(ordinal_);
  request.mutable_connect()->set_nccl_id(nccl::unique_id());
  pair_ = nccl::make_pair(porter.memory().ordinal, request.connect().nccl_id(), /*sends=*/false);
  line_.send(request, patience);
  source_connects_ = true;
}

bool Feed::is_connected(const Patience& patience) {
  while (source_connects_ && line_.has_news()) {
    const auto news = line_.receive<wire::FromSource>(patience);
    if (news.has_problem()) raise("", news.problem());
    ++answers_;
    source_connects_ = news.interim();
  }
  return !pair_ || (pair_->is_connected() && !source_connects_);
}

void Feed::assign(const Reading& reading, const Errand& errand, std::span<const Want> wants) {
  reading_ = &reading;
  errand_ = &errand;
  wants_ = wants;
  ordered_ = false;
  rounds_.clear();
}

template <class Visit>
void Feed::for_each_box(Visit visit) const {
  for (const Errand::Group& group : errand_->groups) {
    const Reading::Kind& kind = reading_->kinds[group.kind];
    for (const std::size_t want : kind.wants) {
      for (const auto& [piece, box] : group.boxes)
        visit(kind, want, wants_[want].holding.pieces[piece].span_of(box));
    }
  }
}

wire::FromSource Feed::answer(const Patience& patience) {
  return await_answer(line_, patience, [&](const wire::FromSource& news) {
    ++answers_;
    if (borrower_) borrower_->follow(news, [&] { return line_.receive_descriptor(patience); });
  });
}

void Feed::tend() {
  const Patience no_wait = [] { throw Hangup("it has stopped in the middle of a message"); };
  is_connected(no_wait);
  while (!source_connects_ && line_.has_news()) {
    const auto news = line_.receive<wire::FromSource>(no_wait);
    if (!news.interim() || !borrower_ || news.opened_size() > 0) throw Hangup("it has failed");
    borrower_->follow(news, nullptr);
  }
}

void Feed::open(std::uint64_t offer, const Patience& patience) {
  wire::ToSource request;
  wire::ToSource::Open& open = *request.mutable_open();
  open.set_offer(offer);
  open.set_ordinal(ordinal_);
  open.set_route(route_);
  if (!std::exchange(ordered_, true)) *open.mutable_order() = reading_->order_for(*errand_);
  line_.send(request, patience);
  opening_ = true;
}

void Feed::await_opening(const Patience& patience) {
  if (!std::exchange(opening_, false)) return;
  const wire::FromSource opened = answer(patience);
  if (opened.unmappable()) {
    borrower_.reset();
    route_ = wire::SHARED_MEMORY;
    rounds_.clear();
  }
  if (borrower_ && opened.operands_size() > 0)
    bind_mapped({opened.operands().data(), static_cast<std::size_t>(opened.operands_size())});
  if (!borrower_ && rounds_.empty()) bind_parcels();
}

void Feed::bind_mapped(std::span<const std::int64_t> operands) {
  rounds_.clear();
  const auto inflows = std::make_shared<std::vector<Inflow>>();
  inflows_ = inflows;
  std::map<std::uint32_t, std::array<std::vector<Item>, 2>> by_way_of_parcels;
  for_each_box([&](const Reading::Kind& kind, std::size_t, Span to) {
    Span from = borrower_->next_span(operands, to.sizes);
    if (kind.round > 0) inflows->push_back({kind.round, from, kind.published, to});
    if (from.dtype == kind.published || to.dtype == kind.published || errand_->catalogue > 0)
      return rounds_[kind.round].copies.add(from, to);
    by_way_of_parcels[kind.round][0].push_back({std::move(from), kind.published});
    by_way_of_parcels[kind.round][1].push_back({std::move(to), kind.published});
  });
  const Memory memory = porter_.memory();
  for (const auto& [round, items] : by_way_of_parcels) {
    rounds_[round].packing.emplace(memory, items[0], kGpuParcelBytes, Parcels::Way::kPack);
    rounds_[round].unpacking.emplace(memory, items[1], kGpuParcelBytes, Parcels::Way::kUnpack);
  }
}

void Feed::bind_parcels() {
  std::map<std::uint32_t, std::vector<Item>> by_round;
  for_each_box([&](const Reading::Kind& kind, std::size_t, Span to) {
    by_round[kind.round].push_back({std::move(to), kind.wire});
  });
  const bool fills_vats = by_round.rbegin()->first > 0;
  inflows_ = fills_vats ? nullptr : std::make_shared<std::vector<Inflow>>();
  for (const auto& [round, items] : by_round) {
    rounds_[round].unpacking.emplace(porter_.memory(), items, parcel_bytes(route_),
                                     Parcels::Way::kUnpack);
  }
}

void Feed::request(std::uint32_t round, std::size_t parcel, bool checksums,
                   const Patience& patience) {
  wire::ToSource request;
  wire::ToSource::Fetch& fetch = *request.mutable_fetch();
  fetch.set_round(round);
  fetch.set_parcel(parcel);
  fetch.set_checksums(checksums);
  direct::Descriptor segment;
  if (route_ == wire::SHARED_MEMORY && !ring_) {
    segment = direct::make_segment(kRingSlots * kHostParcelBytes);
    ring_ = direct::map_segment(segment, 0, kRingSlots * kHostParcelBytes);
    fetch.set_with_ring(true);
  }
  line_.send(request, patience);
  if (segment) line_.send_descriptor(segment.get(), patience);
}

void Feed::receive(const Parcels& parcels, std::size_t parcel, const Patience& patience) {
  answer(patience);
  if (route_ == wire::SHARED_MEMORY) {
    porter_.unpack(parcels, parcel, ring_.get() + parcel % kRingSlots * kHostParcelBytes);
  } else if (route_ == wire::TCP) {
    line_.read(porter_.host_room(), parcels.bytes(parcel), patience);
    porter_.unpack(parcels, parcel, porter_.host_room());
  } else {
    pair_->pass(porter_.gpu_room(), parcels.bytes(parcel), porter_.queue(), [&] {
      patience();
      // The source speaks out of turn only to say that it has failed.
      if (line_.has_news()) answer(patience);
    });
    porter_.run_on_gpu(parcels, parcel);
  }
}

void Feed::read(std::uint32_t round, const Patience& patience) {
  await_opening(patience);
  const auto found = rounds_.find(round);
  if (found == rounds_.end()) return;
  Round& work = found->second;
  porter_.run(work.copies);
  const std::size_t count = work.unpacking ? work.unpacking->size() : 0;
  // With one parcel in flight, no send waits for a receive that is queued behind another.
  const std::size_t window = route_ == wire::NCCL ? 1 : kRingSlots;
  for (std::size_t parcel = 0, asked = 0; parcel < count; ++parcel) {
    patience();
    if (work.packing) {
      porter_.run_on_gpu(*work.packing, parcel);
      porter_.run_on_gpu(*work.unpacking, parcel);
      continue;
    }
    while (asked < std::min(parcel + window, count)) request(round, asked++, false, patience);
    receive(*work.unpacking, parcel, patience);
  }
}

void Feed::verify(std::uint32_t round, const Patience& patience) {
  const auto found = rounds_.find(round);
  if (found == rounds_.end()) return;
  Round& work = found->second;
  if (!work.checking) {
    std::vector<Item> items;
    for_each_box([&](const Reading::Kind& kind, std::size_t want, Span to) {
      if (kind.round != round) return;
      items.push_back({std::move(to), kind.checked});
      work.checked_wants.push_back(want);
    });
    work.checking.emplace(porter_.memory(), items, kHostParcelBytes, Parcels::Way::kPack);
  }
  for (std::size_t parcel = 0; parcel < work.checking->size(); ++parcel) {
    patience();
    request(round, parcel, true, patience);
    porter_.pack(*work.checking, parcel, porter_.host_room());
    const std::vector<std::uint32_t> own = work.checking->checksums(parcel, porter_.host_room());
    const wire::FromSource theirs = answer(patience);
    if (const auto differing = std::ranges::mismatch(own, theirs.checksums()).in1;
        differing != own.end()) {
      const std::size_t item = work.checking->item_of(parcel, differing - own.begin());
      fail<CommunicationError>(
          "{} has another checksum there than here; something wrote to it during the sync, or the "
          "link damaged it",
          quote(wants_[work.checked_wants[item]].holding.name));
    }
  }
}

void Feed::close(const Patience& patience) {
  await_opening(patience);
  wire::ToSource request;
  request.set_close(true);
  line_.send(request, patience);
}

void Feed::confirm(const Patience& patience) { answer(patience); }

}  // namespace shardmesh::sync
