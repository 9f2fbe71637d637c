// The entry point of the `lockstep` command-line tool.

#include <CLI/CLI.hpp>

#include "base/error.h"
#include "base/log.h"
#include "cli/bench_step.h"
#include "cli/commands.h"

namespace lockstep {
namespace {

// A CLI11 validator. Without it, s3://bucket/key would create the local directory "s3:".
std::string rejectUri(const std::string& path) {
  if (!path.contains("://")) return "";
  return fmt::format("'{}' is a URI, but only a local path is supported", path);
}

void addManifestOptions(CLI::App& command, ManifestArguments& arguments) {
  command.add_option("JOB.yaml", arguments.file, "The TrainingJob manifest")->required();
  command
      .add_option_function<std::string>(
          "--set", [&](const std::string& setting) { arguments.settings.push_back(setting); },
          "Override a field under spec, such as sync.backend=gloo")
      ->type_name("PATH=VALUE")
      ->trigger_on_parse();
  command
      .add_option_function<int>(
          "--replicas",
          [&](int count) { arguments.settings.push_back(fmt::format("replicas={}", count)); },
          "Short for --set replicas=N")
      ->type_name("N")
      ->trigger_on_parse();
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", LOCKSTEP_VERSION);
    app_.require_subcommand(1);
    app_.option_defaults()->always_capture_default();
    addLocalCommands();
    addServeCommand();
    addClientCommands();
    addBenchCommands();
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : kExitBadUsage;
    }
    return exitStatus_;
  }

 private:
  CLI::App& addCommand(CLI::App& parent, const char* name, const char* summary,
                       std::function<int()> action) {
    return *parent.add_subcommand(name, summary)->callback([this, action = std::move(action)] {
      exitStatus_ = action();
    });
  }

  CLI::App& addServiceCommand(const char* name, const char* summary, std::function<int()> action) {
    CLI::App& command = addCommand(app_, name, summary, std::move(action));
    command.group("Commands for the service at LOCKSTEP_URL, authenticated by LOCKSTEP_TOKEN");
    command.add_option("-n,--namespace", client_.namespaceName)->type_name("NAME");
    command.add_flag("--json", client_.json, "Print the response as JSON");
    return command;
  }

  CLI::App& addJobCommand(const char* name, const char* summary, std::function<int()> action) {
    CLI::App& command = addServiceCommand(name, summary, std::move(action));
    command.add_option("NAME", client_.name, "The job's name")->required();
    return command;
  }

  void addLocalCommands() {
    CLI::App& run = addCommand(app_, "run", "Run one job on this machine, or resume it",
                               [&] { return runJob(run_); });
    addManifestOptions(run, run_.manifest);
    run.add_option("--output", run_.output, "The output directory (default: runs/NAME)")
        ->check(rejectUri)
        ->type_name("DIR");
    run.add_option("--address", run_.address, "Under mpirun, this host's address for other hosts")
        ->type_name("ADDR");
    run.add_flag("--fresh", run_.fresh, "Archive earlier results and start from scratch");

    addManifestOptions(addCommand(app_, "validate", "Check a manifest, and describe its job",
                                  [&] { return validateJob(validate_); }),
                       validate_);

    CLI::App& predictCommand = addCommand(app_, "predict", "Run inference with a trained model",
                                          [&] { return predict(predict_); });
    predictCommand
        .add_option("DIR", predict_.model, "The job's output directory, or its model file")
        ->required();
    predictCommand
        .add_option("INPUT", predict_.input, "A CSV or array file in the training data's format")
        ->required();
    predictCommand
        .add_option("--output", predict_.output, "A .csv or .npy file (default: CSV on stdout)")
        ->check(rejectUri)
        ->type_name("FILE");
    predictCommand
        .add_option("--id", predict_.idColumns, "An input column to copy to the output; repeatable")
        ->allow_extra_args(false)
        ->type_name("COLUMN");
  }

  void addServeCommand() {
    CLI::App& command =
        addCommand(app_, "serve", "Run jobs for REST clients, locally or on Kubernetes",
                   [&] { return serve(serve_); });
    command
        .add_option("--listen", serve_.listen, "The REST API's address; port 0 picks a free port")
        ->type_name("ADDR:PORT");
    command.add_option("--state", serve_.state, "The directory for the token, jobs and results")
        ->type_name("DIR");
    CLI::Option* const key =
        command.add_option("--tls-key", serve_.key, "The TLS private key")->type_name("PEM");
    key->needs(command.add_option("--tls-cert", serve_.certificate, "The TLS certificate chain")
                   ->type_name("PEM")
                   ->needs(key));
    command.add_flag("--plain-http", serve_.plainHttp,
                     "Allow an address other than loopback without TLS");
    command
        .add_option("--metrics-listen", serve_.metricsListen, "The address that serves /metrics")
        ->type_name("ADDR:PORT");
    command
        .add_option_function<uint64_t>(
            "--namespace-cap", [&](uint64_t bytes) { serve_.namespaceCap = bytes; },
            "The storage quota of each namespace, such as 20GiB")
        ->transform(CLI::AsSizeValue(/*kb_is_1000=*/true));
    CLI::Option* const kubernetes = command.add_flag(
        "--kubernetes", serve_.kubernetes, "Run as the operator of the enclosing cluster");
    command
        .add_option("--max-workers", serve_.maxWorkers,
                    "The worker limit over all jobs; further jobs are queued")
        ->check(CLI::Range(1, 1'000'000))
        ->excludes(kubernetes);
    command
        .add_option("--pod-wrapper", serve_.podWrapper,
                    "A program that is run with each pod's command")
        ->type_name("PROGRAM")
        ->check(CLI::ExistingFile)
        ->excludes(kubernetes);
    command
        .add_flag(
            "--drain", serve_.drain,
            "Serve only the pods that are stopping, and exit; their workers run this themselves")
        ->excludes(kubernetes);
    const auto addOperatorOption = [&](const char* name, auto& value, const char* summary) {
      return command.add_option(name, value, summary)
          ->group("With --kubernetes")
          ->needs(kubernetes);
    };
    kubernetes->needs(
        addOperatorOption("--image", serve_.image, "The pod image for jobs without spec.image"));
    addOperatorOption("--cuda-image", serve_.cudaImage,
                      "The pod image for GPU jobs (default: IMAGE-cuda)");
    addOperatorOption("--image-pull-policy", serve_.imagePullPolicy,
                      "The pull policy for both images");
    kubernetes->needs(
        addOperatorOption("--url", serve_.url, "The URL at which pods reach this service"));
    addOperatorOption("--tls-ca", serve_.caFile,
                      "The CA certificate that pods use to verify this service");
    addOperatorOption("--network-policies", serve_.networkPolicies,
                      "Create a NetworkPolicy for each job");
  }

  void addClientCommands() {
    CLI::App& submit =
        addServiceCommand("submit", "Create a job", [&] { return submitJob(client_, submit_); });
    addManifestOptions(submit, submit_.manifest);
    submit.add_flag("--upload", submit_.upload, "Upload the files that the manifest references");
    submit.add_flag("--wait", submit_.wait, "Show progress, and exit with the job's exit status");

    addServiceCommand("list", "List the jobs", [&] { return listJobs(client_); });
    addJobCommand("status", "Show a job's status", [&] { return showStatus(client_); });
    addJobCommand("logs", "Print a job's log", [&] {
      return showLogs(client_, follow_);
    }).add_flag("-f,--follow", follow_, "Keep streaming until the job stops");
    addJobCommand("scale", "Change a job's number of pods",
                  [&] { return scaleJob(client_, replicas_); })
        .add_option("REPLICAS,--replicas", replicas_)
        ->required();
    addJobCommand("suspend", "Checkpoint a job and stop its pods",
                  [&] { return suspendJob(client_, true); });
    addJobCommand("resume", "Resume a suspended job", [&] { return suspendJob(client_, false); });

    CLI::App& download = addJobCommand("download", "Download a job's results",
                                       [&] { return downloadFiles(client_, download_); });
    download.add_option("FILE", download_.files,
                        "The files to download (default: all except checkpoints)");
    download.add_option("--output", download_.output, "The destination directory (default: NAME)")
        ->check(rejectUri)
        ->type_name("DIR");
    download.add_flag("--force", download_.force, "Overwrite existing files");

    addJobCommand("delete", "Stop and remove a job", [&] {
      return deleteJob(client_, purge_);
    }).add_flag("--purge", purge_, "Also remove the job's results");
  }

  void addBenchCommands() {
    CLI::App& bench = *app_.add_subcommand("bench", "Benchmark collectives and GPU kernels");
    bench.require_subcommand(1);
    CLI::App& step =
        addCommand(bench, "step", "List the GPU calls of a training step, with their cost",
                   [&] { return benchStep(benchStep_); });
    addManifestOptions(step, benchStep_.manifest);
    step.add_flag("--measure", benchStep_.measure, "Run the step on a GPU, and time each call");
    step.add_flag("--json", benchStep_.json, "Print the rows as JSON");

    CLI::App& command = addCommand(bench, "allreduce", "Benchmark all-reduce on fp32 buffers",
                                   [&] { return benchAllReduce(bench_); });
    command.add_option("--workers", bench_.workers)->check(CLI::Range(1, 256));
    command.add_option("--backend", bench_.backend)
        ->check(CLI::IsMember({"auto", "shm", "gloo", "tcp", "nccl"}));
    command.add_option("--floats", bench_.floats, "The buffer sizes, in floats")
        ->delimiter(',')
        ->check(CLI::Range(0, 2'000'000'000));
    command.add_flag("--shared", bench_.shared,
                     "Use buffers in registered shared memory (zero-copy)");
    command.add_flag("--json", bench_.json, "Print a list of {floats, microseconds}");
  }

  CLI::App app_{"Elastic, fault-tolerant, data-parallel training.", "lockstep"};
  int exitStatus_ = 0;
  RunArguments run_;
  ManifestArguments validate_;
  PredictArguments predict_;
  ServeArguments serve_;
  BenchAllReduceArguments bench_;
  BenchStepArguments benchStep_;
  ClientArguments client_;
  SubmitArguments submit_;
  DownloadArguments download_;
  int replicas_ = 0;
  bool follow_ = false;
  bool purge_ = false;
};

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) try {
  return lockstep::CommandLine().run(argc, argv);
} catch (const lockstep::InputError& error) {
  lockstep::logLine("lockstep: {}", error.what());
  return lockstep::kExitBadUsage;
} catch (const std::exception& error) {
  lockstep::logLine("lockstep: {}", error.what());
  return lockstep::kExitJobFailed;
}
