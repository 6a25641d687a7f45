"""Run a task in its own virtual environment, which is created under .venvs/ on first use.

python3 scripts/run.py example [DIRECTORY]  train the denoising U-Net
python3 scripts/run.py classify [PHOTO]     classify a photograph with two pretrained networks
python3 scripts/run.py test [PYTEST ARGS]   run the tests
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Each task's extra in pyproject.toml, and its arguments for Python.
TASKS = {
    "example": ("example", [str(ROOT / "examples" / "denoise.py")]),
    "classify": ("example", [str(ROOT / "examples" / "classify.py")]),
    "test": ("test", ["-m", "pytest", "--numprocesses=auto", "--maxprocesses=8"]),
}


def ensure_environment(extra: str) -> Path:
    """Create or update an environment with jconv and ``extra``, and return its interpreter."""
    version = (ROOT / ".python-version").read_text("utf-8").strip()
    directory = ROOT / ".venvs" / f"{extra}-py{version}"
    python = directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    # The environment is recreated when the clone moves or its dependencies change.
    stamp_path = directory / "installed"
    expected_stamp = bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()
    if not stamp_path.exists() or stamp_path.read_bytes() != expected_stamp:
        print(f"Installing jconv[{extra}] in {directory}", flush=True)
        base_python = shutil.which(f"python{version}") or sys.executable
        if subprocess.call([base_python, "-m", "venv", "--clear", str(directory)], cwd=ROOT):
            sys.exit(f"{base_python} could not create an environment; its message is above")
        install = ["install", "--quiet", "--disable-pip-version-check", "-e", f".[{extra}]"]
        if subprocess.call([str(python), "-m", "pip", *install], cwd=ROOT):
            sys.exit(
                "pip could not install the dependencies; its message is above. "
                f"All of them have builds for Python {version}, which is used if it is on the PATH."
            )
        stamp_path.write_bytes(expected_stamp)
    return python


def main(task: str = "", *args: str) -> int:
    if task not in TASKS:
        sys.exit(__doc__)
    extra, program = TASKS[task]
    command = [str(ensure_environment(extra)), *program, *args]
    return subprocess.call(command, cwd=ROOT if task == "test" else None)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
