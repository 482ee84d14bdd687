"""Running contenders, and printing their rows."""

import statistics
import subprocess
import sys
from pathlib import Path


def script(name, *arguments, python=sys.executable):
    return [python, str(Path(__file__).with_name(name)), *arguments]


def self_timed(command):
    return float(subprocess.check_output(command))


def heading(ours, other, unit="CPU"):
    print(f"\n{f'{unit}, ms':34}{ours:>12}{other:>12}{'ratio':>9} {'(range)':18}target")


def compare(label, target, ours, other, rounds):
    """Print one row, and return whether it meets its target. Each side returns its seconds."""
    times = [(ours(), other()) for _ in range(rounds + 1)][1:]  # the first warms up
    ratios = sorted(a / b for a, b in times)
    ratio = statistics.median(ratios)
    a, b = (statistics.median(side) * 1000 for side in zip(*times, strict=True))
    spread = f"({ratios[0]:.3g}-{ratios[-1]:.3g})"
    verdict = "met" if ratio <= target else "MISSED"
    print(f"{label:34}{a:12.4g}{b:12.4g}{ratio:9.3g} {spread:18}{target:<6g} {verdict}", flush=True)
    return ratio <= target
