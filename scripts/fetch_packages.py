"""Installs packages from conda-forge into a directory, without needing conda or micromamba.

Usage: fetch_packages.py DIRECTORY PACKAGE...
"""

import asyncio
import sys
import tempfile
from pathlib import Path

import rattler


async def install_packages(directory: str, packages: list[str]) -> None:
    with tempfile.TemporaryDirectory() as cache:
        records = await rattler.solve(
            ["conda-forge"],
            packages,
            gateway=rattler.Gateway(cache_dir=Path(cache)),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, directory, cache_dir=Path(cache), show_progress=False)


if __name__ == "__main__":
    asyncio.run(install_packages(sys.argv[1], sys.argv[2:]))
