"""Checks that each C++ directory includes only the directories that CMake declares for it.

A directory may include the directories in its USES list, and whatever those may include.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DECLARATION = re.compile(
    r"^lockstep_add_library\((\w+)(?:\s+USES((?:\s+[a-z_]+\b)+))?", re.MULTILINE
)
INCLUDE = re.compile(r'^#include "(\w+)/', re.MULTILINE)
# These are not libraries: the embedded files and the public headers.
UNRESTRICTED = {"embedded", "lockstep"}
# The MPI module implements an interface of collective/, and is loaded at run time.
MODULE_DEPENDENCIES = {"mpi": ["collective"]}


def find_violations(root: Path) -> list[str]:
    allowed: dict[str, set[str]] = {}
    violations = []
    for parent in (root / "runtime", root / "service"):
        declared = DECLARATION.findall((parent / "CMakeLists.txt").read_text())
        dependencies = {name: uses.split() for name, uses in declared} | MODULE_DEPENDENCIES
        # A directory must be declared after its dependencies, which rules out cycles.
        for name, uses in dependencies.items():
            allowed[name] = {name}.union(*(allowed[dependency] for dependency in uses))
        for file in sorted(parent.glob("*/**/*")):
            if file.suffix not in {".h", ".cpp", ".cu", ".cuh"}:
                continue
            directory = file.relative_to(parent).parts[0]
            violations += [
                f"{file.relative_to(root)} includes {included}/, which {directory} does not declare"
                for included in sorted(set(INCLUDE.findall(file.read_text())) - UNRESTRICTED)
                if included not in allowed.get(directory, {directory})
            ]
    return violations


if __name__ == "__main__":
    sys.exit("\n".join(find_violations(ROOT)) or None)
