#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "spec/job_spec.h"
#include "spec/schema.h"

namespace lockstep {

// A validated TrainingJob with defaults applied and absolute paths. It is cheap to copy. Every
// function that creates one throws an InputError that names the invalid field.
class Manifest {
 public:
  static constexpr size_t kMaxBytes = 1'000'000;
  static constexpr const char* kDefaultNamespace = "default";
  // Relative paths are resolved against this directory in a Kubernetes pod.
  static constexpr const char* kDataMount = "/data";

  // Each of `settings` is PATH=VALUE, where PATH is relative to `spec` and VALUE is YAML. Relative
  // file paths are resolved against `baseDirectory`, and are rejected if it is empty.
  static Manifest parse(const std::string& text, const Path& baseDirectory = {},
                        const std::vector<std::string>& settings = {});
  // Like parse(), but `baseDirectory` defaults to the directory of `file`. It also calls
  // checkLaunchers().
  static Manifest load(const Path& file, const std::vector<std::string>& settings = {},
                       const Path& baseDirectory = {});

  // Returns a copy with a JSON merge patch applied. The patch may change only mutable fields.
  Manifest applyPatch(const std::string& mergePatch) const;

  Manifest withSuspend() const { return applyPatch(R"({"spec": {"suspend": true}})"); }
  // Returns the effective patch: one that sets `epochs` or `steps` also removes the other.
  static Json completePatch(const std::string& mergePatch);

  // Returns a copy in which a defaulted micro-batch size or codec is replaced by the value that was
  // chosen when the job was created.
  Manifest withResumedSettings(size_t storedMicroBatchSize, const std::string& storedCodec) const;
  // Returns a copy in namespace `requested`. Throws if the manifest names a different namespace.
  Manifest withNamespace(const std::string& requested) const;

  const std::string& name() const { return name_; }
  std::string namespaceName() const;
  const JobSpec& spec() const { return spec_; }
  const Json& document() const { return *document_; }

  // Maps each file field to its path.
  std::map<std::string, Path> files() const;
  // Returns an immutable field that differs in `other`, if there is one. File locations are
  // ignored.
  std::optional<std::string> findImmutableDifference(const Manifest& other) const;

 private:
  Manifest(Json document, const Path& baseDirectory);

  Json getImmutableFields() const;

  std::shared_ptr<const Json> document_;
  bool isCodecDefaulted_ = false;
  AnnotatedFields annotatedFields_;
  std::string name_;
  JobSpec spec_;
  bool isMicroBatchDefaulted_ = false;
};

}  // namespace lockstep
