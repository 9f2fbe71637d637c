#include "base/error.h"

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "base/log.h"

namespace lockstep {

void throwInputError(ErrorCode code, std::string_view message) {
  ensure(code != ErrorCode::PeerLost, "the code of an InputError must not be PeerLost");
  if (code == ErrorCode::ResourceExhausted) throw ResourceExhausted("{}", message);
  if (code == ErrorCode::Unavailable) throw Unavailable("{}", message);
  if (code == ErrorCode::DataLoss) throw DataLoss("{}", message);
  throw InputError("{}", message);
}

void failAssertion(std::string_view invariant, const char* file, int line) {
  logLine("lockstep: invariant violated at {}:{}: {}", file, line, invariant);
  std::abort();
}

void throwErrno(const char* call) {
  throw std::system_error(errno, std::generic_category(), call);
}

}  // namespace lockstep
