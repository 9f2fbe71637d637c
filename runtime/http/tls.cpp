#include "http/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "base/error.h"

namespace lockstep::http {
namespace {

auto getModificationTime(const Path& file) {
  std::error_code ignored;
  return std::filesystem::last_write_time(file, ignored);
}

}  // namespace

Certificate::Certificate(Path chain, Path key)
    : chain_(std::move(chain)), key_(std::move(key)), loaded_(load()) {}

Certificate::Loaded Certificate::load() const {
  Loaded loaded{{SSL_CTX_new(TLS_server_method()), SSL_CTX_free}, getModificationTime(chain_)};
  SSL_CTX* const context = loaded.context.get();
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  // Send no close_notify or alert on an idle connection: a client that sees readable data would
  // conclude that the connection is still open.
  SSL_CTX_set_quiet_shutdown(context, 1);
  SSL_CTX_set_options(context, SSL_OP_IGNORE_UNEXPECTED_EOF);
  ERR_clear_error();
  if (SSL_CTX_use_certificate_chain_file(context, chain_.c_str()) != 1 ||
      SSL_CTX_use_PrivateKey_file(context, key_.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context) != 1) {
    std::array<char, 256> cause{};
    ERR_error_string_n(ERR_get_error(), cause.data(), cause.size());
    throw InputError("cannot use the certificate {} with the key {}: {}", chain_.string(),
                     key_.string(), cause.data());
  }
  return loaded;
}

Certificate::Context Certificate::getContext() {
  const auto loaded = loaded_.lock();
  try {
    if (getModificationTime(chain_) != loaded->modificationTime) *loaded = load();
  } catch (const InputError&) {
    // The new key may not have been written yet. Keep using the previous certificate and key.
  }
  return loaded->context;
}

}  // namespace lockstep::http
