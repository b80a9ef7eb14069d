"""The CPU time, memory and longest step of a request at each size limit, and of hard inputs.

python benches/limits.py [NAME ...]     on Linux; the inputs are those of tests/edges.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from edges import HARD, LIMITS, TOO_LONG, within

print(f"{'input':<30}{'size':>12}{'CPU s':>8}{'MB':>6}{'step ms':>9}")
for name, (size, call) in (LIMITS | HARD | TOO_LONG).items():
    if name in (sys.argv[1:] or [name]):
        for each in (size, size + 1) if name in LIMITS else (size // 10, size):
            error, seconds, megabytes, step = within(call, each, 60, 2000)
            figures = f"{each:>12}{seconds:>8.2f}{megabytes:>6}{1000 * step:>9.0f}"
            print(f"{name:<30}{figures}  {error:.50}", flush=True)
