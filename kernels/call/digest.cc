#include "shardmesh/kernels/call/digest.h"

#include <openssl/evp.h>

#include <array>

#include "shardmesh/core/fail.h"

namespace shardmesh::kernels {
namespace {

std::string hash(const EVP_MD* algorithm, std::string_view bytes) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> result{};
  unsigned size = 0;
  if (EVP_Digest(bytes.data(), bytes.size(), result.data(), &size, algorithm, nullptr) != 1) {
    fail<Unavailable>("OpenSSL could not compute a SHA-2 hash; check its configuration");
  }
  return {result.begin(), result.begin() + size};
}

}  // namespace

std::string sha256(std::string_view bytes) { return hash(EVP_sha256(), bytes); }

std::string hash_in_base64(std::string_view algorithm, std::string_view bytes) {
  const std::string raw = hash(algorithm == "sha512" ? EVP_sha512() : EVP_sha256(), bytes);
  std::array<unsigned char, std::size_t{2} * EVP_MAX_MD_SIZE> text{};
  const int size = EVP_EncodeBlock(text.data(), reinterpret_cast<const unsigned char*>(raw.data()),
                                   static_cast<int>(raw.size()));
  return {text.begin(), text.begin() + size};
}

}  // namespace shardmesh::kernels
