#include "shardmesh/sync/puller.h"

#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"
#include "shardmesh/core/wait.h"
#include "shardmesh/sync/problem.h"

namespace shardmesh::sync {
namespace {

/// The publisher still has what it was to give.
class NeighbourLost : public CommunicationError {
 public:
  using CommunicationError::CommunicationError;
};

/// A neighbour that is alive answers ten times a second, even if it is not ready.
class Silence {
 public:
  explicit Silence(const Deadline& deadline)
      : deadline_(deadline), longest_(std::clamp(deadline.seconds() / 4, 0.25, 2.0)) {}

  /// `answers` counts those so far.
  void check(std::uint64_t answers) {
    if (std::exchange(answers_, answers) != answers) since_ = deadline_.elapsed();
    if (deadline_.elapsed() - since_ > longest_) throw Hangup("it is silent");
  }

 private:
  const Deadline& deadline_;
  double longest_;
  double since_ = deadline_.elapsed();
  std::uint64_t answers_ = 0;
};

void check_verifiable(const Reading& reading, std::span<const Want> wants) {
  for (const Reading::Kind& kind : reading.kinds) {
    const Holding& first = wants[kind.wants[0]].holding;
    if (first.dtype == kind.checked || size_of(first.dtype) > size_of(kind.checked)) continue;
    fail(
        "{} is cast to {} by the publisher and then to {}, which verify cannot follow; give the "
        "Publisher no dtype",
        quote(first.name), name(kind.checked), name(first.dtype));
  }
}

}  // namespace

Puller::Puller(const wire::Place& place, std::string owner, std::uint64_t turn,
               std::int64_t max_scratch)
    : reader_{place.host(), turn}, max_scratch_(max_scratch), source_(place, std::nullopt) {
  *shelf_.mutable_address() = source_.address();
  shelf_.set_owner(std::move(owner));
}

void Puller::set_tensors(Parts tensors) {
  auto checked = std::make_unique<Destinations>(std::move(tensors));
  wants_.reset();
  destinations_ = std::move(checked);
}

Porter& Puller::porter_of(Memory memory) {
  return porters_.try_emplace(memory, memory, pool_).first->second;
}

wire::Neighbour Puller::begin() {
  source_.offers().set(++ticket_, Offers::Stage::kPromised, nullptr);
  wire::Neighbour self;
  *self.mutable_address() = source_.address();
  self.set_ticket(ticket_);
  return self;
}

void Puller::end() {
  source_.offers().withdraw_all_but(0);
  if (!std::exchange(in_reading_, false)) return;
  feeds_.clear();
  // An aborted receive may still hold a porter's stream and room.
  wants_.reset();
  porters_.clear();
}

void Puller::tend() {
  std::erase_if(feeds_, [](const auto& entry) {
    try {
      entry.second.first->tend();
      return false;
    } catch (const Error&) {
      return true;
    }
  });
}

void Puller::plan(const std::shared_ptr<const wire::Copy>& published, const wire::FromDesk& grant,
                  bool verify, const Deadline& deadline) {
  if (!wants_ || published != published_) {
    reading_.reset();
    wants_.reset();
    published_ = published;
    wants_ = std::make_unique<Wants>(*destinations_, published->catalogue(), max_scratch_);
    stock_ = std::make_shared<const Stock>(wants_->lasting());
    auto own = std::make_shared<wire::Copy>();
    own->set_id(random_id());
    *own->mutable_catalogue() = catalogue_of(stock_->holdings(), shelf_);
    own_catalogue_ = std::move(own);
  }
  offer_ = std::make_shared<Offer>(stock_, own_catalogue_, deadline.seconds());
  source_.offers().set(ticket_, Offers::Stage::kListed, offer_);
  find_neighbours(grant, deadline);
  update_plan();
  if (verify) check_verifiable(*reading_, wants_->all());
  with_or_without_neighbours([&] { connect(deadline); });
}

void Puller::find_neighbours(const wire::FromDesk& grant, const Deadline& deadline) {
  const std::vector<Neighbour> known = std::exchange(neighbours_, {});
  for (const wire::Neighbour& contact : grant.neighbours()) {
    Neighbour found{contact};
    for (const Neighbour& earlier : known) {
      if (earlier.contact.address().secret() == contact.address().secret())
        found.catalogue = earlier.catalogue;
    }
    wire::ToSource request;
    request.mutable_list()->set_offer(contact.ticket());
    request.mutable_list()->set_known(found.catalogue ? found.catalogue->id() : 0);
    Silence silence(deadline);
    std::uint64_t answers = 0;
    const Patience patience = [&] {
      deadline.check("a subscriber on this host");
      silence.check(answers);
    };
    try {
      const Line line = Line::dial(contact.address(), shelf_.address().place(), patience);
      line.send(request, patience);
      wire::FromSource answer = await_answer(line, patience, [&](const auto&) { ++answers; });
      if (answer.has_copy()) {
        check_catalogue(answer.copy().catalogue());
        found.catalogue = std::make_shared<wire::Copy>(std::move(*answer.mutable_copy()));
      }
      if (found.catalogue) neighbours_.push_back(std::move(found));
    } catch (const CommunicationError&) {
      deadline.check("a subscriber on this host");
    }
  }
}

void Puller::update_plan() {
  std::vector<std::shared_ptr<const wire::Copy>> copies = {published_};
  for (const Neighbour& neighbour : neighbours_) copies.push_back(neighbour.catalogue);
  if (reading_ && copies == planned_from_) return;
  std::vector<const Catalogue*> catalogues;
  catalogues.reserve(copies.size());
  for (const auto& copy : copies) catalogues.push_back(&copy->catalogue());
  reading_.reset();
  reading_ = plan_reading(wants_->all(), catalogues, reader_);
  planned_from_ = std::move(copies);
  ++stats_.plans;
}

const wire::Shelf& Puller::shelf_of(const Errand& errand) const {
  return planned_from_[errand.catalogue]->catalogue().shelves(errand.shelf);
}

Puller::FeedKey Puller::key_of(const Errand& errand) const {
  const wire::Shelf& shelf = shelf_of(errand);
  return {shelf.address().secret(), memory_of(shelf), errand.memory};
}

void Puller::read(const wire::FromDesk& grant, bool verify, const Deadline& deadline) {
  in_reading_ = true;
  with_or_without_neighbours([&] {
    connect(deadline);
    run_plan(grant.offer(), verify, deadline);
  });
  in_reading_ = false;
  for (auto& entry : porters_) entry.second.rest();
  source_.offers().set(ticket_, Offers::Stage::kHeld, offer_);
}

bool Puller::bypass_staging() {
  decltype(inflows_) current;
  for (const Feed* feed : feed_of_errand_) {
    if (!current.emplace_back(feed->inflows())) return false;
  }
  if (current != inflows_) {
    inflows_.clear();
    std::vector<Inflow> all;
    for (const auto& some : current) all.insert(all.end(), some->begin(), some->end());
    has_bypass_ = wants_->vats().plan_bypass(all);
    inflows_ = std::move(current);
  }
  if (has_bypass_)
    wants_->vats().bypass([&](Memory memory) -> Porter& { return porter_of(memory); });
  return has_bypass_;
}

void Puller::with_or_without_neighbours(const std::function<void()>& work) {
  try {
    work();
  } catch (const NeighbourLost&) {
    if (in_reading_) feeds_.clear();
    neighbours_.clear();
    update_plan();
    work();
  }
}

template <class Work>
void Puller::for_each_feed(const Deadline& deadline, const Work& work) {
  for (std::size_t e = 0; e < feed_of_errand_.size(); ++e) {
    const Errand& errand = reading_->errands[e];
    Feed*& feed = feed_of_errand_[e];
    Silence silence(deadline);
    const Patience patience = [&] {
      deadline.check("its data");
      if (errand.catalogue > 0) silence.check(feed != nullptr ? feed->answers() : 0);
    };
    try {
      work(errand, feed, patience);
    } catch (const CommunicationError& error) {
      if (errand.catalogue > 0 && deadline.elapsed() < deadline.seconds())
        throw NeighbourLost(error.what());
      raise(shelf_of(errand).owner() + ": ", problem_of(error));
    }
  }
}

void Puller::connect(const Deadline& deadline) {
  tend();
  feed_of_errand_.assign(reading_->errands.size(), nullptr);
  for_each_feed(deadline, [&](const Errand& errand, Feed*& feed, const Patience& patience) {
    const FeedKey key = key_of(errand);
    if (!feeds_.contains(key)) {
      feeds_.try_emplace(key,
                         std::make_unique<Feed>(shelf_of(errand), shelf_in(errand.memory, shelf_),
                                                porter_of(errand.memory), patience),
                         0);
    }
    feed = feeds_.at(key).first.get();
  });
  for_each_feed(deadline, [&](const Errand& errand, Feed* feed, const Patience& patience) {
    wait_until([&] {
      try {
        if (feed->is_connected(patience)) return true;
      } catch (...) {
        feeds_.erase(key_of(errand));
        throw;
      }
      patience();
      return false;
    });
  });
}

void Puller::run_plan(std::uint64_t offer, bool verify, const Deadline& deadline) {
  const auto each = [&](const auto& work) { for_each_feed(deadline, work); };
  each([&](const Errand& errand, Feed* feed, const Patience& patience) {
    if (std::exchange(feeds_.at(key_of(errand)).second, stats_.plans) != stats_.plans)
      feed->assign(*reading_, errand, wants_->all());
    feed->open(errand.catalogue == 0 ? offer : neighbours_[errand.catalogue - 1].contact.ticket(),
               patience);
  });
  for (std::uint32_t round = 0; round < wants_->num_rounds(); ++round) {
    if (round == 1 && !verify && bypass_staging()) break;
    each([&](const Errand&, Feed* feed, const Patience& p) { feed->read(round, p); });
    if (verify) each([&](const Errand&, Feed* feed, const Patience& p) { feed->verify(round, p); });
    wants_->finish(round, [&](Memory memory) -> Porter& { return porter_of(memory); });
  }
  each([&](const Errand&, Feed* feed, const Patience& p) { feed->close(p); });
  each([&](const Errand& errand, Feed* feed, const Patience& patience) {
    feed->confirm(patience);
    stats_.bytes_by_link[std::string(name(feed->route()))] += reading_->bytes_of(errand);
  });
}

}  // namespace shardmesh::sync
