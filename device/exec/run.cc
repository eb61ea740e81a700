#include "shardmesh/device/exec/run.h"

#include "shardmesh/core/contains.h"
#include "shardmesh/device/exec/crew.h"
#include "shardmesh/device/exec/stream_order.h"
#include "shardmesh/runtime/cpu/thread_pool.h"

namespace shardmesh {
namespace {

void run_alone(const Steps& steps, RunContext context, const Queues& queues) {
  static LongMutex turn;
  std::unique_lock lock(turn, std::defer_lock);
  if (!steps.own_gpus().empty()) {
    lock.lock();
    context.own_gpus = &nccl::local_link(steps.own_gpus());
    follow_last_operation(steps.own_gpus(), queues);
  }
  steps.run(context, queues);
  queues.mark();
}

void run_with_others(const Executable& executable, const Communicator::Turn& turn,
                     RunContext context, const Queues& queues) {
  const Arrangement& arrangement = executable.arrangement();
  const Links& links = *context.session.links();
  const bool uses_nccl = contains(arrangement.nccl_group, links.self());
  const bool waits_on_gpu = uses_nccl || executable.crew() != nullptr;
  const bool any_nccl = !arrangement.nccl_group.empty();
  Communicator::Call call(
      turn,
      {arrangement.uses_near, arrangement.uses_far, any_nccl || !arrangement.pools.empty(),
       any_nccl},
      {waits_on_gpu ? queues[Memory::gpu(links.gpu())] : nullptr, executable.bytes_written() > 0});
  context.call = &call;
  const CpuShare cores(call.num_neighbours() + 1);
  bool began = false;
  try {
    turn.communicator().or_fail(*executable.operation(), [&] {
      call.begin();
      began = true;
      if (Crew* crew = executable.crew()) {
        follow_last_operation({}, queues);
        crew->run(context, queues);
      } else {
        const Steps& steps = *executable.steps();
        if (!steps.nccl_group().empty()) {
          call.open_nccl(steps.nccl_group());
          follow_last_operation(steps.nccl_group(), queues);
        }
        steps.run(context, queues);
      }
      call.end();
      queues.mark();
    });
  } catch (...) {
    // No link may touch memory that is then reused.
    call.call_off();
    if (began && arrangement.uses_far && call.has_far_peers()) context.binding.abandon();
    throw;
  }
  // Results on the host can be read at once, so they must be known to be right.
  if (uses_nccl && executable.memories().size() > 1) call.await_agreement();
}

}  // namespace

void run(const Executable& executable, const std::function<Binding&()>& bind, Resources& resources,
         const Queues& queues) {
  std::optional<Communicator::Turn> turn;
  Binding* binding = nullptr;
  if (Communicator* communicator = executable.communicator()) {
    turn.emplace(*communicator, executable.operation());
    communicator->or_fail(*executable.operation(), [&] { binding = &bind(); });
  } else {
    binding = &bind();
  }
  const ProfilerRange range = executable.trace().run();
  resources.count(&DeviceStats::bytes_written, executable.bytes_written());
  const RunContext context{executable.session(), resources, *binding};
  try {
    turn ? run_with_others(executable, *turn, context, queues)
         : run_alone(*executable.steps(), context, queues);
  } catch (...) {
    queues.mark();  // The buffers now know their earlier uses only through these queues.
    throw;
  }
}

}  // namespace shardmesh
