"""Checks that all extras together resolve on every supported platform and Python. Installs nothing.

    python tools/check_platforms.py [CONSTRAINTS]

An install here proves little about other machines: torch's CPU build accepts any triton, and its
published build just one. What resolves with all extras and the constraints also does with fewer.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PLATFORMS = [
    "x86_64-manylinux_2_28",
    "aarch64-manylinux_2_28",
    "aarch64-apple-darwin",
    "x86_64-pc-windows-msvc",
]
PYTHONS = ["3.11", "3.12", "3.13"]
OLDEST_MACOS = "14.0"  # that torch has wheels for


def resolves(platform, python, constraints):
    command = [sys.executable, "-m", "uv", "pip", "compile", "pyproject.toml", "--all-extras"]
    command += ["--quiet", "--no-config", "--no-python-downloads", "--constraints", constraints]
    command += ["--python-platform", platform, "--python-version", python]
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": OLDEST_MACOS}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    verdict = f"FAILS\n{done.stderr}" if done.returncode else "resolves"
    print(f"{platform}, Python {python}: {verdict}", flush=True)
    return done.returncode == 0


def main(constraints=ROOT / "constraints.txt"):
    constraints = Path(constraints).resolve()
    with ThreadPoolExecutor(3) as pool:  # most of the time is spent waiting for the index
        found = list(pool.map(lambda at: resolves(*at, constraints), product(PLATFORMS, PYTHONS)))
    return 0 if all(found) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
