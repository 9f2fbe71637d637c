"""Mutation test of the safety rules of the membership protocol (see docs/architecture.md).

Each mutation removes one rule from a copy of a source file. The copy is compiled at -O0 and linked
into the simulation of an existing build, which must then fail. The test fails if a mutation
survives, or if its pattern does not match exactly once.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CORE = "service/core/coordinator_core.cpp"
GANG = "service/rendezvous/gang.cpp"
MEMBERSHIP = "service/rendezvous/membership.cpp"
MESSAGES = "runtime/protocol/messages.cpp"
PARTICIPANT = "runtime/elastic/participant.cpp"
SIMULATION = "bin/lockstep-simulation"
COMPILE_FLAGS = ["-std=c++23", "-O0", "-w", f"-I{ROOT}/runtime", f"-I{ROOT}/service"]
# Parsing these headers takes most of a mutant's compile time, so they are precompiled once.
COMMON_HEADERS = ["algorithm", "deque", "functional", "ranges", "set"]
COMMON_HEADERS += ["base/clock.h", "base/error.h", "base/log.h", "protocol/messages.h"]


@dataclass(frozen=True)
class Mutation:
    rule: str
    source: str
    pattern: str  # A regular expression.
    replacement: str
    failing_seed: int  # The first seed to try. It may stop failing if the simulation changes.


MUTATIONS = [
    Mutation("A generation is stored before use", MEMBERSHIP, r"  store\(next\);", "", 3),
    Mutation(
        "Rendezvous keys belong to one generation",
        MEMBERSHIP,
        r"isFormedSinceRestart_ && generation == generation_\.number && isIntact\(\)",
        "generation > 0",
        35,
    ),
    Mutation(
        "A generation waits for the members of the previous one",
        MEMBERSHIP,
        r"if \(mustWaitForOthers\(next\)\) return false;",
        "",
        0,
    ),
    Mutation(
        "No rollback happens while an unresponsive worker may hold a later step",
        MEMBERSHIP,
        r"state\.maxCommittedStep > next\.start\.step",
        "false",
        17,
    ),
    Mutation(
        "The heartbeat timeout advances only while the coordinator runs",
        MEMBERSHIP,
        r"kMaxTickInterval = 300ms",
        "kMaxTickInterval = 1h",
        1,
    ),
    Mutation(
        "One of two partitioned workers is quarantined",
        MEMBERSHIP,
        r"evicted->quarantinedUntil = [^;]+;",
        "",
        92,
    ),
    Mutation(
        "A stale join request is ignored",
        MEMBERSHIP,
        r"\|\|\s+request\.\w+ <= state->info\.\w+",
        "",
        1602,
    ),
    Mutation(
        "The source rank has the greatest state version, ordered by step first",
        MEMBERSHIP,
        r"max_element\(next\.members, \{\}, &MemberInfo::(\w+)\)",
        r"max_element(next.members, {}, [](auto& member) { return member.\1.generation; })",
        4956,
    ),
    Mutation(
        "A checkpoint takes precedence over older live state",
        MEMBERSHIP,
        r"if \(checkpoint_\.step > next\.start\.step\)",
        "if (checkpoint_.exists() && !next.start.exists())",
        1218,
    ),
    Mutation(
        "A draining worker exits only after its step is held elsewhere",
        MEMBERSHIP,
        r"if \(isStepReplicatedOrCheckpointed\(state\.info\.\w+\.step\)\) return",
        "return",
        7,
    ),
    Mutation(
        "State versions are compared by generation as well as by step",
        PARTICIPANT,
        r"(\]\.\w+) != generation_\.start\b",
        r"\1.step != generation_.start.step",
        80,
    ),
    Mutation(
        "A state is received into a spare buffer",
        PARTICIPANT,
        r"return self_\.\w+\.exists\(\);",
        "return false;",
        2236,
    ),
    Mutation(
        "A step is committed only by the next collective",
        PARTICIPANT,
        r"  if \(\w+ \|\| self_\.\w+\.step >= totalSteps_\)",
        r"  commitLastStep();\g<0>",
        0,
    ),
    Mutation(
        "All workers stay until the model is published",
        PARTICIPANT,
        r"(\} else \{\n(?: +//.*\n)+ +stage_ = )Stage::Join;",
        r"\1stage_ == Stage::Finalize ? Stage::Exit : Stage::Join;",
        0,
    ),
    Mutation(
        "Only the coordinator publishes a file",
        MESSAGES,
        r"\w*[sS]tagedCheckpointName\(StateVersion (\w+), WorkerId \w+\) \{",
        r'\g<0> return fmt::format("../checkpoints/step-{:09}-generation-{}.safetensors", '
        r"\1.step, \1.generation);",
        0,
    ),
    Mutation(
        "A new generation starts with an empty rendezvous store",
        CORE,
        r"  store_\.reset\(formed\);",
        '  if (!store_.findValue("0")) store_.reset(formed);',
        13,
    ),
    Mutation(
        "An attempt stops when it loses a pod",
        GANG,
        r"healthyCount < size_ \|\| hasNewPod",
        "false",
        4,
    ),
    Mutation(
        "An attempt succeeds only when all of its pods do",
        GANG,
        r"succeededCount == size_",
        "succeededCount > 0",
        4,
    ),
    Mutation(
        "An attempt needs minReplicas pods",
        GANG,
        r"std::ssize\(ready\) < config\.minPodCount",
        "ready.empty()",
        134,
    ),
]


def apply_mutation(mutation):
    """Returns the mutated source text. Exits unless the pattern matches exactly once."""
    text = (ROOT / mutation.source).read_text()
    mutated, match_count = re.subn(mutation.pattern, mutation.replacement, text)
    if match_count != 1:
        sys.exit(
            f"mutation {mutation.rule!r}: the pattern {mutation.pattern!r} matches "
            f"{mutation.source} {match_count} times; expected exactly 1"
        )
    return mutated


def get_link_arguments(build_directory):
    """Returns the compiler, and the flags and inputs with which Ninja links the simulation."""
    command = subprocess.check_output(
        ["ninja", "-t", "commands", "-s", SIMULATION], cwd=build_directory, text=True
    )
    link_command = next(part for part in command.split("&&") if f"-o {SIMULATION}" in part)
    compiler, *arguments = shlex.split(link_command.replace(f"-o {SIMULATION}", ""))
    return compiler, [argument for argument in arguments if "--dependency-file" not in argument]


class MutantBuilder:
    def __init__(self, build_directory, output_directory):
        self.build_directory = build_directory
        self.output_directory = output_directory
        self.compiler, self.link_arguments = get_link_arguments(build_directory)
        self.header = output_directory / "common.h"
        self.header.write_text("".join(f"#include <{name}>\n" for name in COMMON_HEADERS))
        self.run_compiler(*COMPILE_FLAGS, "-x", "c++-header", self.header)

    def run_compiler(self, *arguments):
        subprocess.run([self.compiler, *arguments], cwd=self.build_directory, check=True)

    def build_mutant(self, source_text):
        """Returns the path of a simulation in which `source_text` replaces its original file."""
        program = self.output_directory / "mutant"
        source, object_file = program.with_suffix(".cpp"), program.with_suffix(".o")
        source.write_text(source_text)
        self.run_compiler(*COMPILE_FLAGS, "-include", self.header, "-c", source, "-o", object_file)
        # The mutated object comes first, so the linker prefers its definitions to the library's.
        self.run_compiler(
            object_file, "-Wl,--allow-multiple-definition", *self.link_arguments, "-o", program
        )
        return program


def find_failure(program, first_seed, seed_count):
    """Returns the first failing seed and the simulation's message for it, or None."""
    result = subprocess.run(
        [program, str(first_seed), str(seed_count)], capture_output=True, text=True, check=False
    )
    if result.returncode == 0:
        return None
    match = re.search(r"^seed (\d+) .*", result.stdout + result.stderr, re.MULTILINE)
    if match is None:
        sys.exit(f"{program} exited with {result.returncode} and named no seed: {result.stderr}")
    return int(match[1]), match[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the build directory")
    parser.add_argument("--seeds", type=int, default=20_000, help="seeds to try per mutation")
    parser.add_argument("--filter", default="", help="run only the rules that contain this text")
    arguments = parser.parse_args()
    build_directory = arguments.build.resolve()

    # All patterns are checked before the first compilation, so that a stale one fails at once.
    mutants = [(m, apply_mutation(m)) for m in MUTATIONS if arguments.filter in m.rule]
    if not mutants:
        sys.exit(f"--filter {arguments.filter!r} matches no rule")
    survivor_count = 0
    with tempfile.TemporaryDirectory() as output_directory:
        builder = MutantBuilder(build_directory, Path(output_directory))
        for mutation, source_text in mutants:
            program = builder.build_mutant(source_text)
            failure = find_failure(program, mutation.failing_seed, arguments.seeds)
            if failure is None:
                survivor_count += 1
                print(f"SURVIVED {arguments.seeds} seeds: {mutation.rule}", flush=True)
                continue
            seed, message = failure
            if find_failure(build_directory / SIMULATION, seed, 1):
                sys.exit(f"seed {seed} also fails without a mutation")
            hint = "" if seed == mutation.failing_seed else f" (set failing_seed to {seed})"
            print(f"killed: {mutation.rule}: {message}{hint}", flush=True)
    return 1 if survivor_count else 0


if __name__ == "__main__":
    sys.exit(main())
