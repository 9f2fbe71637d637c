#pragma once

#include <array>

#include <httplib.h>

#include "base/clock.h"

namespace lockstep::http {

std::string getPeerAddress(int socket);

// Adapts a client socket to httplib::Stream, and limits the bytes and time that a request may use.
// cpp-httplib itself limits neither the headers nor a chunked body.
class Connection final : public httplib::Stream {
 public:
  // If `tls` is null, the connection uses plain HTTP.
  Connection(int socket, SSL_CTX* tls);

  // Waits for the first byte of the next request.
  bool waitForRequest();
  // Makes read() fail after `bytes` more bytes, or if less than 1 MiB arrives within 30 s.
  void setReadLimit(size_t bytes);
  bool isPeerClosed() const;
  const std::string& peer() const { return peer_; }

  // These always return true, because read() and write() wait for the socket themselves.
  bool is_readable() const override { return true; }
  bool is_writable() const override { return true; }
  ssize_t read(char* to, size_t size) override;
  ssize_t write(const char* from, size_t size) override;
  void get_remote_ip_and_port(std::string& ip, int& /*port*/) const override { ip = peer_; }
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  socket_t socket() const override { return socket_; }

 private:
  bool fillBuffer();
  bool waitForRetry(TimePoint deadline) const;

  int socket_;
  std::string peer_;
  std::unique_ptr<BIO, void (*)(BIO*)> bio_;
  std::array<char, 16384> buffer_{};
  std::string_view unread_;
  size_t allowedBytes_ = 0;
  size_t bytesSinceRenewal_ = 0;
  TimePoint deadline_;
};

}  // namespace lockstep::http
