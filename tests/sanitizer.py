"""Runs tests under NVIDIA's compute-sanitizer."""

import re
import subprocess
import sys

import pytest

from .processes import ROOT

REFUSAL = "Device not supported"


def run_sanitized(*selection):
    """Prints each line as it comes, so that a run which is cut short keeps its findings and is not taken for hung."""
    # Without the second flag it would also follow every compiler that Triton starts.
    sanitizer = ["compute-sanitizer", "--error-exitcode=1", "--target-processes=application-only"]
    command = [*sanitizer, sys.executable, "-u", "-m", "pytest", "-v", "-p", "no:cacheprovider", *selection]
    output = ""
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as child:
        for line in child.stdout:
            print(line, end="", flush=True)
            output += line
            if REFUSAL in line:
                child.kill()
                pytest.skip("compute-sanitizer does not support this device")
    assert child.returncode == 0, output[-4000:]
    assert re.search(r"\d+ passed", output), "no test ran under the sanitizer"
