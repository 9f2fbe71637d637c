#include "local/job_database.h"

#include <sqlite3.h>

#include <SQLiteCpp/SQLiteCpp.h>
#include <SQLiteCpp/VariadicBind.h>

#include "base/error.h"
#include "controller/state_json.h"

namespace lockstep {
namespace {

constexpr int kFormatVersion = 1;

constexpr const char* kSchema = R"(
  CREATE TABLE jobs (
    uid TEXT PRIMARY KEY, manifest TEXT NOT NULL, secret TEXT NOT NULL,
    generation_number INTEGER NOT NULL, generation TEXT NOT NULL,
    spec_is_newer INTEGER NOT NULL, memory TEXT NOT NULL, status TEXT NOT NULL,
    fate INTEGER NOT NULL);
  CREATE TABLE pods (
    uid TEXT NOT NULL REFERENCES jobs, number INTEGER NOT NULL, pid INTEGER NOT NULL,
    birth TEXT NOT NULL, service_url TEXT NOT NULL, PRIMARY KEY (uid, number));)";

ErrorCode toErrorCode(int sqliteCode) {
  if (sqliteCode == SQLITE_FULL || sqliteCode == SQLITE_NOMEM) return ErrorCode::ResourceExhausted;
  if (sqliteCode == SQLITE_CORRUPT || sqliteCode == SQLITE_NOTADB) return ErrorCode::DataLoss;
  return ErrorCode::Unavailable;
}

}  // namespace

template <typename Action>
auto JobDatabase::runLocked(const Action& action) {
  const std::scoped_lock lock(mutex_);
  try {
    return action();
  } catch (const Json::exception& error) {
    throw DataLoss("the job database {} has a corrupt record: {}", name_, error.what());
  } catch (const SQLite::Exception& error) {
    throwInputError(toErrorCode(error.getErrorCode()),
                    fmt::format("the job database {}: {}", name_, error.what()));
  }
}

template <typename... Values>
int JobDatabase::execute(const char* sql, const Values&... values) {
  return runLocked([&] {
    SQLite::Statement statement(*database_, sql);
    SQLite::bind(statement, values...);
    return statement.exec();
  });
}

JobDatabase::JobDatabase(const Path& file) : name_(file.empty() ? ":memory:" : file.string()) {
  // The database holds the jobs' secrets, so only its owner may read it. SQLite gives its WAL files
  // the same permissions.
  if (!file.empty() && !std::filesystem::exists(file)) {
    OutputFile(file, OutputFile::Mode::TruncatePrivate).sync();
  }
  runLocked([&] {
    database_ = std::make_unique<SQLite::Database>(name_, SQLite::OPEN_READWRITE);
    const int version = database_->execAndGet("PRAGMA user_version").getInt();
    if (version > kFormatVersion) {
      throw InputError(
          "{} has format version {}, but this release supports version {}; upgrade Lockstep", name_,
          version, kFormatVersion);
    }
    database_->exec("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL");
    if (version == 0) {
      database_->exec(
          fmt::format("BEGIN; {} PRAGMA user_version = {}; COMMIT", kSchema, kFormatVersion));
    }
  });
}

JobDatabase::~JobDatabase() = default;

std::vector<JobRecord> JobDatabase::listJobs() {
  return runLocked([&] {
    std::vector<JobRecord> records;
    SQLite::Statement row(*database_, "SELECT * FROM jobs ORDER BY rowid");
    const auto getText = [&](const char* column) { return row.getColumn(column).getString(); };
    while (row.executeStep()) {
      records.push_back(
          {.uid = getText("uid"),
           .manifest = Manifest::parse(getText("manifest")),
           .secret = getText("secret"),
           .generation = decode<Generation>(getText("generation")),
           .isSpecNewerThanGeneration = row.getColumn("spec_is_newer").getInt() != 0,
           .state = Json::parse(getText("memory")),
           .status = decode<JobStatus>(getText("status")),
           .deletionState = static_cast<DeletionState>(row.getColumn("fate").getInt())});
    }
    return records;
  });
}

void JobDatabase::insertJob(const JobRecord& job) {
  execute("INSERT INTO jobs VALUES (?, ?, ?, ?, ?, 0, ?, ?, 0)", job.uid,
          toJsonString(job.manifest.document()), job.secret, job.generation.number,
          encode(job.generation), toJsonString(job.state), encode(job.status));
}

void JobDatabase::deleteJob(const std::string& uid) {
  execute("DELETE FROM pods WHERE uid = ?", uid);
  execute("DELETE FROM jobs WHERE uid = ?", uid);
}

void JobDatabase::storeManifest(const std::string& uid, const Manifest& manifest,
                                DeletionState deletionState) {
  execute("UPDATE jobs SET manifest = ?, fate = ?, spec_is_newer = 1 WHERE uid = ?",
          toJsonString(manifest.document()), static_cast<int>(deletionState), uid);
}

void JobDatabase::storeGeneration(const std::string& uid, const Generation& generation) {
  const int changedRowCount = execute(
      "UPDATE jobs SET generation_number = ?1, generation = ?2, spec_is_newer = 0 "
      "WHERE uid = ?3 AND generation_number < ?1",
      generation.number, encode(generation), uid);
  ensure(changedRowCount == 1, "only one coordinator at a time stores a job's generations");
}

void JobDatabase::storeState(const std::string& uid, const ControllerState& state,
                             const JobStatus& status) {
  execute("UPDATE jobs SET memory = ?, status = ? WHERE uid = ?", toJsonString(state),
          encode(status), uid);
}

std::vector<PodRecord> JobDatabase::listPods(const std::string& uid) {
  return runLocked([&] {
    std::vector<PodRecord> records;
    SQLite::Statement row(*database_,
                          "SELECT number, pid, birth, service_url FROM pods WHERE uid = ?");
    row.bind(1, uid);
    while (row.executeStep()) {
      records.push_back({row.getColumn(0).getInt(), row.getColumn(1).getInt(),
                         row.getColumn(2).getString(), row.getColumn(3).getString()});
    }
    return records;
  });
}

void JobDatabase::insertPod(const std::string& uid, const PodRecord& pod) {
  execute("INSERT INTO pods VALUES (?, ?, ?, ?, ?)", uid, pod.number, pod.pid, pod.startTime,
          pod.serviceUrl);
}

void JobDatabase::deletePod(const std::string& uid, int number) {
  execute("DELETE FROM pods WHERE uid = ? AND number = ?", uid, number);
}

}  // namespace lockstep
