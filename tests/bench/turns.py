"""Time turns against other agent libraries and two bare loops, all on the same server."""

import os
import statistics
import time
from collections import Counter
from typing import NamedTuple

import arena
from arena import CONTENDERS, FRAMEWORKS, LIMIT_SECONDS, TooSlow
from report import heading, judge, milliseconds

BEST = "the best framework"
LIBRARIES = ("aiohttp", "qi_core", *FRAMEWORKS, "qi_core+LiteLLM", "litellm")
MOST_ROUNDS, LEAST_ROUNDS = 15, 3
CLOSE = 1.25
"""A framework within this factor of the best may turn out to be the best."""


class Target(NamedTuple):
    ours: str
    other: str
    most: float
    of: str = "cpu"
    """The measure: "cpu", or "exit" for the seconds from the last output to the process's end."""


class Row(NamedTuple):
    title: str
    targets: list
    job: tuple = ()
    units: int = 1
    """What the job's time is divided by."""
    names: tuple = LIBRARIES
    most_bytes: int | None = None
    enough_seconds: float = 10
    """A contender that has taken this long skips the rounds after `LEAST_ROUNDS`."""
    variables: tuple = ()

    def run(self):
        only = os.environ["CONTENDERS"].split()
        names = [contender for contender in self.names if contender in only or not only]
        print(f"\n{self.title:44}{'CPU, ms':>12}{'peak MB':>9}{'rounds':>8}", flush=True)
        with arena.serving() as url:
            runs = self.race(names, url)
        for name in names:
            print(f"{name:44}{self.figures(runs.get(name))}")
        heading("ours", "the other", width=44)
        return self.verdicts(runs, only)

    def verdicts(self, runs, only):
        met = []
        for ours, other, most, of in self.targets:
            if other == BEST and {*FRAMEWORKS} & {*runs}:
                other = leaders(runs)[0]
            label = f"{ours} / {other}" + ("" if of == "cpu" else f", elapsed to {of}")
            if {ours, other} <= {*runs}:
                pairs = zip(runs[ours], runs[other], strict=False)
                met.append(judge(label, most, [self.each(pair, of) for pair in pairs], width=44))
            elif not only or {ours, other} <= {*only}:
                print(f"{label:44}MISSED, for want of a figure")
                met.append(False)
        if self.most_bytes and "qi_core" in runs:
            met.append(median(runs["qi_core"], "bytes") <= self.most_bytes)
            print(f"qi_core in {self.most_bytes / 1e6:g} MB: {'met' if met[-1] else 'MISSED'}")
        return met

    def race(self, names, url):
        """Run every contender once, and then more rounds of those that a target depends on."""
        runs, spent = {name: [] for name in names}, Counter()
        if not self.job:  # a job has its own warm-up
            for name in names:
                self.once(name, url)
        for round in range(MOST_ROUNDS):
            for name in names:
                began = time.monotonic()
                try:
                    runs[name].append(self.once(name, url))
                except TooSlow:
                    del runs[name]
                spent[name] += time.monotonic() - began
            judged = {*leaders(runs), *(name for target in self.targets for name in target[:2])} & {
                *runs
            }
            names = [contender for contender in names if contender in judged]
            if round + 1 >= LEAST_ROUNDS:
                names = [contender for contender in names if spent[contender] < self.enough_seconds]
        return runs

    def once(self, name, url):
        return arena.run(name, url, self.job, self.variables)

    def each(self, runs, of):
        return [measured[of] / self.units for measured in runs]

    def figures(self, runs):
        if not runs:
            return f"stopped after {LIMIT_SECONDS} s"
        cpu, size = median(runs, "cpu") / self.units, median(runs, "bytes")
        return f"{milliseconds(cpu)}{size / 1e6:9.0f}{len(runs):8}"


class Version(Row):
    def once(self, name, url):
        used = arena.metered([CONTENDERS[name].command[0], "--version"])
        assert "0." in used["lines"][0], used
        return used


def median(runs, of):
    return statistics.median(run[of] for run in runs)


def leaders(runs):
    """Return the best framework, and then those close behind it."""
    cpu = {name: median(runs[name], "cpu") for name in FRAMEWORKS if name in runs}
    return [
        framework
        for framework in sorted(cpu, key=cpu.get)
        if cpu[framework] <= CLOSE * min(cpu.values())
    ]


THIN = Target("qi_core+LiteLLM", "litellm", 1.1)
ROWS = {
    "process": Row(
        "A whole process, one answer",
        [
            Target("qi_core", BEST, 1 / 3),
            Target("qi_core", "aiohttp", 2),
            Target("qi", "aiohttp", 2),
            Target("qi", "qi-0.3.0", 1 / 6),
            THIN,
            Target("qi+LiteLLM", "litellm", 1 / 4, of="exit"),
        ],
        names=("qi", *LIBRARIES, "qi+LiteLLM", "qi-0.3.0"),
        most_bytes=60_000_000,
        enough_seconds=60,
    ),
    "version": Version("qi --version", [Target("qi", "qi-0.3.0", 1 / 4)], names=("qi", "qi-0.3.0")),
    "step50": Row(
        "A step of a 50-step turn",
        [Target("qi_core", BEST, 1 / 5), Target("qi_core", "aiohttp", 3), THIN],
        job=(1, 50, 20),
        units=50,
    ),
    "step500": Row(
        "A step of a 500-step turn",
        [Target("qi_core", BEST, 1 / 10), THIN],
        job=(1, 500, 20),
        units=500,
    ),
    "chunk": Row(
        "A chunk of a 5,000-chunk answer",
        [Target("qi_core", BEST, 1 / 4), Target("qi_core", "aiohttp", 6), THIN],
        job=(1, 1, 5000),
        units=5000,
    ),
    "crowd": Row(
        "200 sessions of 5 steps at once",
        [Target("qi_core", BEST, 1 / 4), THIN],
        job=(200, 5, 20),
    ),
}

ON_CLAUDE = {
    "targets": [Target("qi_core", BEST, 1 / 4)],
    "names": ("qi_core", "agno", "pydantic-ai"),
    "variables": (("CLAUDE", "claude-sonnet-5-6"),),  # the README's model
    "enough_seconds": 40,
}
ANTHROPIC_ROWS = {
    "anthropic-process": Row("Anthropic: a whole process, one answer", **ON_CLAUDE),
    "anthropic-step": Row(
        "Anthropic: a step of a 50-step turn", job=(1, 50, 20), units=50, **ON_CLAUDE
    ),
    "anthropic-chunk": Row(
        "Anthropic: a chunk of a 5,000-chunk answer", job=(1, 1, 5000), units=5000, **ON_CLAUDE
    ),
}
