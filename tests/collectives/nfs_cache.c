// Preloaded, it gives one folder's tree the lookup cache of an NFS client: a name that was missing
// stays missing until the process opens the folder that it is in, or makes the name itself.

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { kMostMisses = 256, kLongestPath = 512 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static char misses[kMostMisses][kLongestPath];
int misses_cached = 0;

static int is_cached(const char* path) {
  const char* root = getenv("NFS_ROOT");
  return root != NULL && strncmp(path, root, strlen(root)) == 0 && strlen(path) < kLongestPath;
}

static int was_missing(const char* path) {
  int found = 0;
  pthread_mutex_lock(&mutex);
  for (int i = 0; i < kMostMisses && !found; ++i) {
    const size_t length = strlen(misses[i]);
    found = length > 0 && strncmp(path, misses[i], length) == 0 &&
            (path[length] == '\0' || path[length] == '/');
  }
  pthread_mutex_unlock(&mutex);
  if (found) errno = ENOENT;
  return found;
}

static void note(const char* path, int failed) {
  if (!failed || errno != ENOENT || !is_cached(path)) return;
  pthread_mutex_lock(&mutex);
  char* miss = strcpy(misses[misses_cached++ % kMostMisses], path);
  for (size_t end = strlen(miss); miss[end - 1] == '/'; --end) miss[end - 1] = '\0';
  pthread_mutex_unlock(&mutex);
}

/// Forgets `path` itself, or else the names directly inside it.
static void forget(const char* path, int inside) {
  size_t length = strlen(path);
  while (length > 0 && path[length - 1] == '/') --length;
  pthread_mutex_lock(&mutex);
  for (int i = 0; i < kMostMisses; ++i) {
    if (strncmp(misses[i], path, length) != 0) continue;
    const char* rest = misses[i] + length;
    if (inside ? *rest == '/' && strchr(rest + 1, '/') == NULL : *rest == '\0') misses[i][0] = '\0';
  }
  pthread_mutex_unlock(&mutex);
}

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

FILE* fopen64(const char* path, const char* mode) {
  if (mode[0] == 'r' && was_missing(path)) return NULL;
  FILE* file = REAL(fopen64)(path, mode);
  note(path, file == NULL);
  return file;
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const int mode = (flags & O_CREAT) != 0 ? va_arg(rest, int) : 0;
  va_end(rest);
  if ((flags & O_CREAT) != 0) forget(path, 0);
  if (was_missing(path)) return -1;
  const int descriptor = REAL(open)(path, flags, mode);
  note(path, descriptor < 0);
  return descriptor;
}

int access(const char* path, int mode) {
  if (was_missing(path)) return -1;
  const int result = REAL(access)(path, mode);
  note(path, result != 0);
  return result;
}

int mkdir(const char* path, mode_t mode) {
  forget(path, 0);
  return REAL(mkdir)(path, mode);
}

int rename(const char* from, const char* to) {
  forget(to, 0);
  return REAL(rename)(from, to);
}

DIR* opendir(const char* path) {
  if (was_missing(path)) return NULL;
  forget(path, 1);
  return REAL(opendir)(path);
}
