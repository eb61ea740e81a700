#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

#pragma GCC visibility push(default)
namespace shardmesh {

/// The root of every exception that the library throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The caller's mistake. Nothing was changed or sent.
class InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// An index that a tensor does not have.
class OutOfRange : public InvalidArgument {
 public:
  using InvalidArgument::InvalidArgument;
};

/// Malformed text. `offset()` is the byte of the input at which the fault lies.
class ParseError : public InvalidArgument {
 public:
  ParseError(const std::string& message, std::string cause, std::size_t offset)
      : InvalidArgument(message), cause_(std::move(cause)), offset_(offset) {}

  /// The fault alone, without the quoted input.
  const std::string& cause() const { return cause_; }
  std::size_t offset() const { return offset_; }

 private:
  std::string cause_;
  std::size_t offset_;
};

/// A GPU, driver or library that the call needs is missing.
class Unavailable : public Error {
 public:
  using Error::Error;
};

/// An allocation failed. Inputs are intact.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// CUDA reported a failure.
class DeviceError : public Error {
 public:
  using Error::Error;
};

/// A call between processes has failed. Later calls of the same processes, in the same channel,
/// fail at once until the job is started afresh.
class CommunicationError : public Error {
 public:
  using Error::Error;
};

/// A wait passed its deadline.
class Timeout : public CommunicationError {
 public:
  using CommunicationError::CommunicationError;
};

/// Two ranks called different operations.
class Disagreement : public CommunicationError {
 public:
  using CommunicationError::CommunicationError;
};

}  // namespace shardmesh
#pragma GCC visibility pop
