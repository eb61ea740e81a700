// The members of Communicator that pass strings, whose sizes only their senders know.

#include <algorithm>
#include <numeric>

#include "shardmesh/collectives/communicator.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/runtime/buffer.h"
#include "shardmesh/runtime/caching_allocator.h"

namespace shardmesh {
namespace {

/// Memory of the library's own, on the host or on a GPU, that one exchange goes through. After a
/// failure a link may still touch it, which a caller's string would not survive.
class Tray {
 public:
  Tray(Links& links, Standing& standing, QueuePtr queue, std::int64_t bytes)
      : standing_(standing),
        queue_(std::move(queue)),
        buffer_(queue_ ? Memory::gpu(links.gpu()) : Memory::host(), bytes,
                std::make_shared<CachingAllocator>(), queue_) {}
  Tray(const Tray&) = delete;
  Tray& operator=(const Tray&) = delete;
  ~Tray() {
    if (std::uncaught_exceptions() > exceptions_) buffer_.abandon();
  }

  Wire take(std::int32_t peer, std::int64_t bytes) {
    used_ += bytes;
    return {peer, static_cast<char*>(buffer_.data()) + used_ - bytes, bytes, queue_.get()};
  }

  void copy(void* to, const void* from, std::int64_t bytes) const {
    if (bytes > 0) backend(buffer_.memory()).copy(to, from, bytes, queue_);
  }

  /// A copy with pageable memory would block behind a stuck exchange, past any deadline.
  void settle() const {
    if (!queue_) return;
    queue_->mark();
    const std::unique_ptr<Marker> marker = queue_->marker();
    standing_.wait("work on its GPU", [&] { return marker->reached(); });
  }

 private:
  Standing& standing_;
  QueuePtr queue_;
  Buffer buffer_;
  std::int64_t used_ = 0;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace

std::vector<std::string> Communicator::Call::swap(std::span<const Letter> letters,
                                                  std::span<const std::int32_t> senders) {
  const auto pass = [&](std::span<const Letter> out, const Dims& sizes) {
    const auto repeats = [&](std::size_t i) {
      return i > 0 && out[i].text.data() == out[i - 1].text.data();
    };
    std::int64_t bytes = std::reduce(sizes.begin(), sizes.end());
    for (std::size_t i = 0; i < out.size(); ++i) bytes += repeats(i) ? 0 : std::ssize(out[i].text);
    Tray tray(links_, communicator_.standing_, letters_by_nccl_ ? gpu_work_.queue : nullptr, bytes);
    tray.settle();
    std::vector<Wire> sends;
    for (std::size_t i = 0; i < out.size(); ++i) {
      sends.push_back(repeats(i) ? sends.back() : tray.take(0, std::ssize(out[i].text)));
      sends.back().peer = out[i].peer;
      if (!repeats(i)) tray.copy(sends.back().data, out[i].text.data(), sends.back().bytes);
    }
    std::vector<Wire> receives;
    for (std::size_t s = 0; s < senders.size(); ++s)
      receives.push_back(tray.take(senders[s], sizes[s]));
    letters_by_nccl_ ? links_.nccl().exchange(sends, receives) : exchange(sends, receives);
    tray.settle();
    std::vector<std::string> texts(receives.size());
    for (std::size_t s = 0; s < receives.size(); ++s) {
      texts[s].resize(sizes[s]);
      tray.copy(texts[s].data(), receives[s].data, sizes[s]);
    }
    tray.settle();
    return texts;
  };

  Dims sizes(letters.size());
  std::vector<Letter> headers;
  for (std::size_t i = 0; i < letters.size(); ++i) {
    sizes[i] = std::ssize(letters[i].text);
    headers.push_back({letters[i].peer, direct::bytes_of(sizes[i])});
  }
  const std::vector<std::string> heard = pass(headers, Dims(senders.size(), sizeof(std::int64_t)));
  // NCCL compares nothing, so these are sizes only if the peers came for the same thing.
  if (letters_by_nccl_) await_agreement();
  sizes.resize(senders.size());
  for (std::size_t s = 0; s < senders.size(); ++s) {
    heard[s].copy(reinterpret_cast<char*>(&sizes[s]), sizeof(std::int64_t));
  }
  return pass(letters, sizes);
}

std::string Communicator::Call::consult(std::span<const std::int32_t> group,
                                        const std::string& message, const Answer& answer) {
  if (links_.self() != group[0]) {
    const Letter letter{group[0], message};
    swap({&letter, 1}, {});
    return swap({}, group.first(1))[0];
  }
  std::vector<std::string> all = swap({}, group.subspan(1));
  all.insert(all.begin(), message);
  std::string reply = answer(all);
  std::vector<Letter> letters;
  for (const std::int32_t peer : group.subspan(1)) letters.push_back({peer, reply});
  swap(letters, {});
  return reply;
}

void Communicator::converse(const OperationPtr& operation, bool for_gpus,
                            const std::function<void(Call&)>& talk) {
  const LinkMap& map = links_.map();
  const bool slow = !map.hosts_can_join(members()) || (for_gpus && map.needs_store(members()));
  const bool by_nccl = slow && map.nccl_can_join(members());
  if (!by_nccl && !map.hosts_can_join(members())) {
    fail<Unavailable>(
        "{}: this job was started with only NCCL between its hosts, and that does not join these "
        "processes; start it with mpirun, a directory or a store",
        operation->description);
  }
  const Turn turn(*this, operation);
  Call call(turn, {.near = !by_nccl, .far = !by_nccl, .gpus = by_nccl, .nccl = by_nccl},
            {by_nccl ? backend(Memory::gpu(links_.gpu())).queue({}) : nullptr});
  try {
    or_fail(*operation, [&] {
      call.begin();
      if (by_nccl) call.open_nccl(members());
      call.letters_by_nccl_ = by_nccl;
      talk(call);
      call.end();
    });
  } catch (...) {
    call.call_off();
    throw;
  }
}

std::string Communicator::consult(const OperationPtr& operation, const std::string& message,
                                  const Answer& answer) {
  std::string reply;
  converse(operation, false, [&](Call& call) { reply = call.consult(members(), message, answer); });
  return reply;
}

std::vector<std::string> Communicator::all_to_all(const OperationPtr& operation,
                                                  const std::vector<std::string>& letters,
                                                  bool for_gpus) {
  std::vector<Call::Letter> out;
  std::vector<std::int32_t> others;
  for (std::size_t m = 0; m < members().size(); ++m) {
    if (members()[m] == links_.self()) continue;
    others.push_back(members()[m]);
    out.push_back({members()[m], letters[m]});
  }
  std::vector<std::string> received;
  converse(operation, for_gpus, [&](Call& call) {
    received = call.swap(out, others);
    for (const Call::Letter& letter : out) {
      count_carried(call.letters_by_nccl_ ? LinkKind::kNccl : call.host_link(letter.peer),
                    std::ssize(letter.text));
    }
  });
  received.emplace(received.begin() +
                   (std::ranges::find(members(), links_.self()) - members().begin()));
  return received;
}

}  // namespace shardmesh
