#pragma once

#include <exception>
#include <string>

#include "shardmesh/core/error.h"
#include "shardmesh/sync/protocol.pb.h"

/// Errors, as they pass between processes.
namespace shardmesh::sync {

inline wire::Problem make_problem(const std::string& text,
                                  wire::Problem::Kind kind = wire::Problem::COMMUNICATION) {
  wire::Problem problem;
  problem.set_kind(kind);
  problem.set_text(text);
  return problem;
}

inline wire::Problem problem_of(const Error& error) {
  if (dynamic_cast<const InvalidArgument*>(&error) != nullptr)
    return make_problem(error.what(), wire::Problem::INVALID);
  return make_problem(error.what(), dynamic_cast<const Timeout*>(&error) != nullptr
                                        ? wire::Problem::TIMEOUT
                                        : wire::Problem::COMMUNICATION);
}

[[noreturn]] inline void raise(const std::string& prefix, const wire::Problem& problem) {
  const std::string text = prefix + problem.text();
  if (problem.kind() == wire::Problem::INVALID) throw InvalidArgument(text);
  if (problem.kind() == wire::Problem::TIMEOUT) throw Timeout(text);
  throw CommunicationError(text);
}

}  // namespace shardmesh::sync
