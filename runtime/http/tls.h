#pragma once

#include <memory>

#include "base/file.h"
#include "base/synchronized.h"

struct ssl_ctx_st;

namespace lockstep::http {

// A server's certificate chain and private key, as PEM files. Both are reloaded when the chain file
// changes.
class Certificate {
 public:
  using Context = std::shared_ptr<ssl_ctx_st>;

  // Throws InputError if a file cannot be read, or the key does not match the certificate.
  Certificate(Path chain, Path key);

  Context getContext();

 private:
  struct Loaded {
    Context context;
    std::filesystem::file_time_type modificationTime;
  };

  Loaded load() const;

  Path chain_;
  Path key_;
  Synchronized<Loaded> loaded_;
};

}  // namespace lockstep::http
