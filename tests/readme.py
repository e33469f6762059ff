"""Run the README's example, and hold its output against what the README shows.

`python tests/readme.py` does so with whatever jaxops that Python has installed.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def block(language):
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    return re.search(rf"```{language}\n(.*?)```", text, re.DOTALL)[1]


def check_example():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "example.py").write_text(block("python"), encoding="utf-8")
        printed = subprocess.check_output([sys.executable, "example.py"], cwd=folder, text=True)
    assert printed == block("text"), f"The README's example now prints:\n{printed}"


if __name__ == "__main__":
    check_example()
