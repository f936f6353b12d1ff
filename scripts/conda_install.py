"""Installs packages from conda-forge into a folder, with no conda program."""

import argparse
import asyncio
import sys
from pathlib import Path

from rattler import Subdir, VirtualPackage, install, solve
from rattler.exceptions import GatewayError, InstallerError, SolverError


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("specs", nargs="+", metavar="NAME=VERSION")
    parser.add_argument("--platform", help="such as linux-aarch64; by default, this machine's")
    given = parser.parse_args()
    wanted = " ".join(given.specs)
    print(f"Installing conda-forge's {wanted} into {given.folder}.", file=sys.stderr)
    platforms = [Subdir(given.platform), Subdir("noarch")] if given.platform else None
    try:
        records = await solve(
            ["conda-forge"],
            given.specs,
            platforms=platforms,
            virtual_packages=VirtualPackage.detect(),
        )
        await install(records, Path(given.folder).resolve(), show_progress=False)
    except (GatewayError, InstallerError, SolverError) as error:
        sys.exit(f"error: conda-forge did not give {wanted}: {error}")


if __name__ == "__main__":
    asyncio.run(main())
