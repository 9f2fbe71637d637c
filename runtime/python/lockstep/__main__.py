"""The `lockstep` command."""

import os
import sys
from pathlib import Path


def main() -> None:
    # Makes `python` in a job's command resolve to the environment that contains this package.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    program = Path(__file__).parent / "native/bin/lockstep"
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()
