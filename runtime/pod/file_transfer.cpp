#include "pod/file_transfer.h"

#include <condition_variable>

#include "base/error.h"
#include "base/log.h"

namespace lockstep {

void downloadUploadedInputs(const http::Endpoint& coordinator, const Path& directory) {
  CoordinatorClient client(coordinator);
  const auto fetch = [&](const std::string& name, const Path& file) {
    if (!client.downloadFile(std::string(kUploadRoute) + name, file)) {
      throw DataLoss("the job's uploaded input files no longer exist on the service");
    }
  };
  const Path index = directory / ".index";
  fetch("", index);
  for (const auto& [name, bytes] : decode<FileListing>(readText(index, 1 << 20))) {
    fetch(name, directory / name);
  }
}

PvcMirror::PvcMirror(const http::Endpoint& coordinator, Path directory, int pod)
    : client_(coordinator),
      directory_(std::move(directory)),
      pod_(pod),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

bool PvcMirror::update() {
  const std::optional<MirrorResponse> response =
      client_.tryCall(MirrorRequest{pod_, readPvcListing(directory_)}, 2s);
  return response && applyFileOps(directory_, response->fileOps) && response->isDone;
}

void PvcMirror::run(const std::stop_token& stop) try {
  std::mutex timerMutex;
  std::unique_lock lock(timerMutex);
  for (std::condition_variable_any timer;
       !timer.wait_for(lock, stop, 1s, [&] { return stop.stop_requested(); });) {
    update();
  }
  const TimePoint deadline = Clock::now() + 10s;
  while (!update() && Clock::now() < deadline) std::this_thread::sleep_for(20ms);
} catch (const std::exception& error) {
  logLine("lockstep-pod: stopped mirroring the job status to the PVC: {}", error.what());
}

}  // namespace lockstep
