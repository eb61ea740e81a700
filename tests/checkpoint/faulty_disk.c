// Preloaded into a test's process, it makes one chosen call that changes the disk go wrong.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

enum Fault { kKill, kDiskFull, kDelay };

static atomic_int calls;
static int chosen = -1;
static enum Fault fault;
static int armed;
static char trace[4096];

/// Call number `call` from now on goes wrong; under kDelay, it only takes 0.6 s.
void faulty_arm(int call, int kind) {
  memset(trace, 0, sizeof(trace));
  calls = 0;
  chosen = call;
  fault = kind;
  armed = 1;
}

/// Disarms it, and gives a letter for each call since it was armed.
const char* faulty_trace(void) {
  armed = 0;
  return trace;
}

static int strikes(char letter) {
  if (!armed) return 0;
  const int call = calls++;
  if (call + 1 < (int)sizeof(trace)) trace[call] = letter;
  if (fault == kDelay && call == chosen) usleep(600000);
  return call == chosen && fault != kDelay;
}

static int go_wrong(void) {
  if (fault == kKill) raise(SIGKILL);
  errno = ENOSPC;
  return -1;
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

ssize_t pwrite(int file, const void* data, size_t size, off_t offset) {
  if (!strikes('w')) return REAL(pwrite)(file, data, size, offset);
  REAL(pwrite)(file, data, size / 2, offset);
  return go_wrong();
}

int fallocate(int file, int mode, off_t offset, off_t size) {
  return strikes('a') ? go_wrong() : REAL(fallocate)(file, mode, offset, size);
}

int fsync(int file) { return strikes('s') ? go_wrong() : REAL(fsync)(file); }
int rename(const char* from, const char* to) {
  return strikes('r') ? go_wrong() : REAL(rename)(from, to);
}
int unlink(const char* path) { return strikes('u') ? go_wrong() : REAL(unlink)(path); }
