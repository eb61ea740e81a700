#include "shardmesh/sync/data/source.h"

#include "shardmesh/collectives/direct/locality.h"
#include "shardmesh/collectives/nccl/pair.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/wait.h"
#include "shardmesh/sync/data/mapped.h"
#include "shardmesh/sync/problem.h"

namespace shardmesh::sync {
namespace {

/// The source's end of one Feed.
class Clerk {
 public:
  Clerk(const Line& line, Offers& offers, std::shared_ptr<CachingAllocator> pool)
      : line_(line), offers_(offers), pool_(std::move(pool)) {}

  /// Until the line ends, or a request fails.
  void serve() {
    try {
      for (;;) {
        auto request = line_.receive<wire::ToSource>([&] { tell_of_freed_memory(); });
        if (request.has_connect()) connect(request.connect());
        if (request.has_open()) open(*request.mutable_open());
        if (request.has_fetch()) fetch(request.fetch());
        if (request.has_close()) close();
        if (request.has_list()) list(request.list());
      }
    } catch (const Error& error) {
      if (in_payload_) return;
      wire::FromSource answer;
      *answer.mutable_problem() = problem_of(error);
      // Whatever it is here, to the reader it is a failure of its source.
      if (answer.problem().kind() == wire::Problem::INVALID) answer.mutable_problem()->clear_kind();
      line_.send(answer, [] { throw Hangup("it does not listen"); });
    }
  }

 private:
  void reply(const wire::FromSource& answer = {}) const {
    line_.send(answer, [] {});
  }

  std::shared_ptr<Offer> await(std::uint64_t id, Offers::Stage stage) const {
    wire::FromSource interim;
    interim.set_interim(true);
    for (;; reply(interim)) {
      if (auto offer = offers_.await(id, stage)) return offer;
    }
  }

  void list(const wire::ToSource::List& request) const {
    const std::shared_ptr<Offer> offer = await(request.offer(), Offers::Stage::kListed);
    wire::FromSource answer;
    if (offer->catalogue() == nullptr) throw CommunicationError("it is no subscriber");
    if (offer->catalogue()->id() != request.known()) *answer.mutable_copy() = *offer->catalogue();
    reply(answer);
  }

  void connect(const wire::ToSource::Connect& request) {
    constexpr std::chrono::milliseconds kInterimPeriod(100);
    backend(Memory::gpu(request.ordinal()));
    pair_ = nccl::make_pair(request.ordinal(), request.nccl_id(), /*sends=*/true);
    wire::FromSource interim;
    interim.set_interim(true);
    Clock::time_point due = Clock::now();
    wait_until([&] {
      if (Clock::now() >= due) {
        reply(interim);
        due = Clock::now() + kInterimPeriod;
      }
      return pair_->is_connected();
    });
    reply();
  }

  void open(wire::ToSource::Open& request) {
    offer_ = await(request.offer(), Offers::Stage::kHeld);
    if (!porter_) {
      porter_.emplace(request.ordinal() < 0 ? Memory::host() : Memory::gpu(request.ordinal()),
                      pool_);
      route_ = request.route();
      if (route_ == wire::CUDA_IPC) lender_.emplace(request.ordinal());
    }
    const bool is_new = request.has_order() || offer_->stock().stamp() != stamp_;
    if (request.has_order()) order_ = std::move(*request.mutable_order());
    stamp_ = offer_->stock().stamp();
    if (is_new) parcels_.clear();
    if (!lender_) return reply();

    wire::FromSource answer;
    std::shared_lock use = offer_->use();
    const std::vector<Allocation> pieces = lender_->lend(offer_->stock(), order_, is_new, answer);
    use.unlock();
    reply(answer);
    for (const Allocation& piece : pieces) {
      use = offer_->use();
      const direct::Descriptor descriptor = lender_->export_piece(piece);
      use.unlock();
      line_.send_descriptor(descriptor.get(), [&] { offer_->check(); });
    }
    if (!answer.unmappable()) return;
    lender_.reset();
    route_ = wire::SHARED_MEMORY;
  }

  const Parcels& parcels_for(const wire::ToSource::Fetch& request) {
    const std::pair key(request.round(), request.checksums());
    if (!parcels_.contains(key)) {
      std::map<std::uint32_t, std::vector<Item>> rounds;
      offer_->stock().fill(order_, porter_->memory(), [&](const auto& group, Span span) {
        const DType packed = dtype_of(request.checksums() ? group.checked() : group.wire());
        rounds[group.round()].push_back({std::move(span), packed});
      });
      const std::int64_t limit = request.checksums() ? kHostParcelBytes : parcel_bytes(route_);
      for (const auto& [round, items] : rounds) {
        parcels_.try_emplace({round, request.checksums()}, porter_->memory(), items, limit,
                             Parcels::Way::kPack);
      }
    }
    return parcels_.at(key);
  }

  void fetch(const wire::ToSource::Fetch& request) {
    if (!offer_) throw CommunicationError("no offer is open");
    const Patience while_held = [&] { offer_->check(); };
    if (request.with_ring()) {
      ring_ = direct::map_segment(line_.receive_descriptor(while_held), 0,
                                  kRingSlots * kHostParcelBytes);
    }
    const Parcels& parcels = parcels_for(request);
    const std::size_t parcel = request.parcel();
    const std::int64_t bytes = parcels.bytes(parcel);
    const auto pack = [&](char* host) {
      const std::shared_lock use = offer_->use();
      host != nullptr ? porter_->pack(parcels, parcel, host) : porter_->run_on_gpu(parcels, parcel);
    };

    if (request.checksums()) {
      pack(porter_->host_room());
      wire::FromSource answer;
      for (const std::uint32_t sum : parcels.checksums(parcel, porter_->host_room()))
        answer.add_checksums(sum);
      reply(answer);
    } else if (route_ == wire::SHARED_MEMORY && ring_) {
      pack(ring_.get() + parcel % kRingSlots * kHostParcelBytes);
      reply();
    } else if (route_ == wire::TCP) {
      pack(porter_->host_room());
      reply();
      in_payload_ = true;
      line_.write({porter_->host_room(), static_cast<std::size_t>(bytes)}, while_held);
      in_payload_ = false;
    } else if (route_ == wire::NCCL && pair_) {
      pack(nullptr);
      reply();
      send_over_nccl(bytes);
    } else {
      throw CommunicationError("its route has no parcels");
    }
  }

  /// The kernel waits for the reader, and holds up whoever synchronises this GPU. A snapshot stays
  /// on offer while its owner does that, so this wait needs a limit of its own.
  void send_over_nccl(std::int64_t bytes) {
    constexpr double kLongestSeconds = 30;
    const double limit = std::min(offer_->timeout(), kLongestSeconds);
    Stopwatch watch;
    pair_->pass(porter_->gpu_room(), bytes, porter_->queue(), [&] {
      offer_->check();
      if (line_.is_hung_up()) throw Hangup("the reader has gone");
      if (watch.read() <= limit) return;
      fail<Timeout>("it stopped sending, since {} bytes were not taken within {:g} s; pull again",
                    bytes, limit);
    });
  }

  void close() {
    if (!offer_) throw CommunicationError("no offer is open");
    std::exchange(offer_, nullptr)->check();
    porter_->rest();
    reply();
  }

  /// A reader's mapping would keep the memory from whoever needs it next.
  void tell_of_freed_memory() {
    if (!lender_ || offer_) return;
    wire::FromSource news;
    news.set_interim(true);
    lender_->sweep(news);
    if (news.dropped_size() > 0) reply(news);
  }

  const Line& line_;
  Offers& offers_;
  std::shared_ptr<CachingAllocator> pool_;

  wire::Route route_ = wire::TCP;
  wire::Order order_;
  std::shared_ptr<Offer> offer_;  // While it is open.
  std::uint64_t stamp_ = 0;
  std::map<std::pair<std::uint32_t, bool>, Parcels> parcels_;  // By round, and if for checksums.
  bool in_payload_ = false;

  std::optional<Porter> porter_;
  std::optional<Lender> lender_;
  std::shared_ptr<char> ring_;
  std::unique_ptr<nccl::Pair> pair_;
};

}  // namespace

Source::Source(const wire::Place& place, const std::optional<std::string>& tcp)
    : server_(place, tcp, [this](const Line& line) { Clerk(line, offers_, pool_).serve(); }) {}

}  // namespace shardmesh::sync
