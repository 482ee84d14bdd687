"""Running contenders, and printing their rows."""

import os
import statistics
import subprocess
import sys
from pathlib import Path


def script(name, *arguments, python=sys.executable):
    return [python, str(Path(__file__).parent / name), *arguments]


def peer(name, program="python"):
    """Return a program in the environment that noxfile.py has made for a peer."""
    return str(Path(os.environ.get("PEERS", ""), name, "bin", program))


def self_timed(command):
    return float(subprocess.check_output(command))


def milliseconds(seconds):
    return f"{float(f'{seconds * 1000:.4g}'):12g}"


def heading(ours, other, unit="CPU", width=34):
    print(f"\n{f'{unit}, ms':{width}}{ours:>12}{other:>12}{'ratio':>9} {'(range)':18}target")


def compare(label, target, ours, other, rounds):
    """Print one row, and return whether it meets its target. Each side returns its seconds."""
    times = [(ours(), other()) for _ in range(rounds + 1)][1:]  # the first warms up
    return judge(label, target, times)


def judge(label, target, times, width=34):
    """Print one row from both sides' seconds in each round. Return whether it meets its target."""
    ratios = sorted(a / b for a, b in times)
    ratio = statistics.median(ratios)
    a, b = (milliseconds(statistics.median(side)) for side in zip(*times, strict=True))
    spread = f"({ratios[0]:.3g}-{ratios[-1]:.3g})"
    verdict = "met" if ratio <= target else "MISSED"
    figures = f"{a}{b}{ratio:9.3g} {spread:18}{target:<6.3g}"
    print(f"{label:{width}}{figures} {verdict}", flush=True)
    return ratio <= target
