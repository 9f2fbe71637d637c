#include "coordinator/artifact_store.h"

#include <gmock/gmock.h>

#include "support/temporary_directory.h"

namespace lockstep {
namespace {

class NamespaceOwner : public testing::Test {
 protected:
  Path makeJobDirectory(const std::string& uid, std::chrono::hours age) const {
    const Path path = artifacts.getJobDirectory("team", "job", uid);
    makeDirectory(path);
    last_write_time(path, std::chrono::file_clock::now() - age);
    return path;
  }

  TemporaryDirectory directory;
  ArtifactStore artifacts{directory.path(), std::nullopt};
  std::chrono::sys_seconds creationTime =
      std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now() - 2h);
};

TEST_F(NamespaceOwner, ArchivesTheFilesOfAnotherUid) {
  artifacts.assignNamespace("team", "first", creationTime);
  const Path results = makeJobDirectory("a", 0h);
  makeDirectory(artifacts.getUploadDirectory("team", "data"));
  artifacts.assignNamespace("team", "first", creationTime);
  EXPECT_TRUE(exists(results));

  artifacts.assignNamespace("team", "second", creationTime);
  EXPECT_THAT(artifacts.listJobDirectories("team"), testing::IsEmpty());
  EXPECT_FALSE(exists(artifacts.getUploadDirectory("team", "data")));
  EXPECT_TRUE(exists(directory.path() / "deleted-namespaces/jobs/team/job/a"));
}

TEST_F(NamespaceOwner, WithoutARecordedUidKeepsTheFilesSinceTheNamespaceWasCreated) {
  makeJobDirectory("earlier", 3h);
  const Path current = makeJobDirectory("current", 1h);
  artifacts.assignNamespace("team", "first", creationTime);
  EXPECT_THAT(artifacts.listJobDirectories("team"), testing::ElementsAre(current));
}

}  // namespace
}  // namespace lockstep
