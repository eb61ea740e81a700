#include "shardmesh/collectives/direct/locality.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "shardmesh/collectives/direct/in_place.h"
#include "shardmesh/collectives/direct/neighbours.h"
#include "shardmesh/collectives/library_info.h"
#include "shardmesh/core/fail.h"
#include "shardmesh/core/text.h"

namespace shardmesh {
namespace direct {
namespace {

constexpr char kProbe = 1;

std::string first_line(const char* path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

/// Equal for two processes of one kernel exactly when the path leads both to the same thing.
std::string identity_of(const char* path) {
  struct stat status {};
  stat(path, &status);
  return fmt::format("{}.{} ", status.st_dev, status.st_ino);
}

void try_sharing(const std::string& name, Socket& listener) {
  listener = Socket::listen(name);
  Socket connection;
  std::string message;
  Descriptor received;
  const bool passed =
      Socket::connect(name, connection) == Socket::Result::kDone &&
      connection.send("?", make_segment(segment_bytes(1)).get()) == Socket::Result::kDone &&
      listener.accept().receive(message, received) == Socket::Result::kDone;
  if (!passed) throw CommunicationError("a Unix socket does not pass descriptors");
  map_segment(received, 0, segment_bytes(1));
}

}  // namespace

Descriptor make_segment(std::int64_t bytes) {
  rlimit limit{};
  // Passing that limit would raise a signal.
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < static_cast<rlim_t>(bytes)) {
    throw CommunicationError("'ulimit -f' is too low for shared memory");
  }
  Descriptor segment(memfd_create("shardmesh", MFD_CLOEXEC));
  if (!segment) fail_system("memfd_create");
  if (ftruncate(segment.get(), bytes) != 0) fail_system("ftruncate");
  return segment;
}

std::shared_ptr<char> map_segment(const Descriptor& segment, std::int64_t offset,
                                  std::int64_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, segment.get(), offset);
  if (start == MAP_FAILED) fail_system("mmap");
  return {static_cast<char*>(start), [bytes](char* same) { munmap(same, bytes); }};
}

Locality find_locality(std::optional<bool> wanted, Socket& listener) {
  if (!wanted.value_or(environment_count("SHARDMESH_DIRECT").value_or(1) != 0)) {
    return {.obstacle = "direct links are turned off"};
  }
  std::random_device random;
  Locality found{
      .kernel = first_line("/proc/sys/kernel/random/boot_id"),
      .user = identity_of("/proc/self/ns/user") + std::to_string(geteuid()),
      .container = identity_of("/proc/self/ns/net") + first_line("/proc/self/attr/current"),
      .gpu_container = identity_of("/proc/self/ns/pid") + identity_of("/proc/self/ns/ipc") +
                       identity_of("/dev/shm"),
      .socket = fmt::format("shardmesh.{:08x}{:08x}", random(), random()),
      .probe = reinterpret_cast<std::uintptr_t>(&kProbe),
      .pid = getpid()};
  try {
    if (found.kernel.empty()) throw CommunicationError("/proc does not say which machine this is");
    try_sharing(found.socket, listener);
  } catch (const CommunicationError& error) {
    found.obstacle = error.what();
    listener = Socket();
  }
  return found;
}

}  // namespace direct

std::string shared_memory_problem() {
  direct::Socket listener;
  return direct::find_locality(std::nullopt, listener).obstacle;
}

// Ranks are siblings, and a child that reads its parent is under the same rules as they are.
std::string in_place_problem() {
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0) {
    _exit(direct::can_read(parent, reinterpret_cast<std::uintptr_t>(&direct::kProbe)) ? 0 : 1);
  }
  int status = 1;
  if (child > 0) waitpid(child, &status, 0);
  return status == 0 ? "" : direct::kReadsRefused;
}

}  // namespace shardmesh
