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

void run_with_others(const Executable& executable, RunContext context, const Queues& queues) {
  const Arrangement& arrangement = executable.arrangement();
  const bool uses_nccl = contains(arrangement.nccl_group, context.session.self());
  const bool waits_on_gpu = uses_nccl || executable.crew() != nullptr;
  Communicator::Call call(
      *executable.communicator(), executable.operation(),
      {arrangement.uses_near, arrangement.uses_far, waits_on_gpu, queues.capturing()});
  context.call = &call;
  Links& links = call.links();
  const CpuShare cores(call.num_neighbours() + 1);
  bool greeted = false;
  try {
    // The failure is noted while the call has its turn, or another thread would use a link in
    // mid-call.
    executable.or_fail([&] {
      call.greet();
      greeted = true;
      if (Crew* crew = executable.crew()) {
        follow_last_operation({}, queues);
        crew->run(context, queues);
      } else {
        const Steps& steps = *executable.steps();
        if (!steps.nccl_group().empty()) {
          call.open_nccl(steps.nccl_group(), queues[Memory::gpu(links.gpu())]);
          follow_last_operation(steps.nccl_group(), queues);
        }
        steps.run(context, queues);
      }
      queues.mark();
    });
  } catch (...) {
    // No link may touch memory that is then reused.
    if (uses_nccl) {
      links.gpu_link().abort();  // Or earlier calls would hand the crew what NCCL leaves behind.
      links.nccl().settle();
    }
    if (greeted && arrangement.uses_far && call.has_far_peers()) context.binding.abandon();
    throw;
  }
  // Results on the host can be read at once, so they must be known to be right.
  if (uses_nccl && executable.memories().size() > 1) links.monitor().await_agreement();
}

}  // namespace

void run(const Executable& executable, Binding& binding, Resources& resources,
         const Queues& queues) {
  const ProfilerRange range = executable.trace().run();
  resources.bytes_written += executable.bytes_written();
  const RunContext context{executable.session(), resources, binding};
  try {
    if (executable.communicator() == nullptr)
      return run_alone(*executable.steps(), context, queues);
    run_with_others(executable, context, queues);
  } catch (...) {
    queues.mark();  // The buffers now know their earlier uses only through these queues.
    throw;
  }
}

}  // namespace shardmesh
