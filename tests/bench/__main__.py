"""Times, as ratios. Name `turns`, `sessions`, `appends` or `interface` to run only those.

Each figure is the median of several rounds. A round runs every contender once, so that a busy
moment on the machine hits them alike. Exits with 1 if a target is missed.
"""

import contextlib
import os
import platform
import sys
import tempfile

import appends
import interface
import sessions
import turns

SUITES = {"turns": turns, "sessions": sessions, "appends": appends, "interface": interface}

print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
met = []
for name in sys.argv[1:] or SUITES:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ.update(
            PYTHONPYCACHEPREFIX=f"{folder}/bytecode",
            QI_AGENT_HOME=f"{folder}/agent",
            LITELLM_LOCAL_MODEL_COST_MAP="True",
        )
        met += SUITES[name].run()
sys.exit(0 if all(met) else 1)
