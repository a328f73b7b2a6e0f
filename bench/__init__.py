"""The benchmark. It is not in the wheel: run `python -m bench` in a checkout."""

from pathlib import Path

ROOT = Path(__file__).parent.parent
