// NCCL, for SHARDMESH_NCCL_LIBRARY, with counters that a test reads and faults that it can arm.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

enum { kSystemError = 2 };

int groups_to_fail;
int aborts_are_slow;
int communicators_made;
int communicators_joined;
_Atomic int communicators_aborted;

int ncclGroupEnd(void) {
  const int status = ((int (*)(void))dlsym(RTLD_NEXT, __func__))();
  return groups_to_fail-- > 0 ? kSystemError : status;
}

int ncclCommInitAll(void* communicators, int count, const int* gpus) {
  communicators_made += count;
  return ((int (*)(void*, int, const int*))dlsym(RTLD_NEXT, __func__))(communicators, count, gpus);
}

typedef struct {
  char bytes[128];
} Id;

int ncclCommInitRankConfig(void* communicator, int count, Id id, int rank, void* config) {
  ++communicators_joined;
  return ((int (*)(void*, int, Id, int, void*))dlsym(RTLD_NEXT, __func__))(communicator, count, id,
                                                                           rank, config);
}

int ncclCommAbort(void* communicator) {
  static _Atomic int begun;
  if (aborts_are_slow) usleep(5000000 + 200000 * begun++);
  const int status = ((int (*)(void*))dlsym(RTLD_NEXT, __func__))(communicator);
  ++communicators_aborted;
  return status;
}

__attribute__((destructor)) static void check_slow_aborts(void) {
  if (!aborts_are_slow || communicators_aborted == communicators_joined) return;
  fputs("the process ended before its aborts\n", stderr);
  _exit(3);
}
