"""Run a command with a time limit, and print its output and its use of resources as JSON.

This is a process of its own because a child's peak memory starts at that of its parent.
"""

import json
import os
import subprocess
import sys
import threading
import time

limit, *command = sys.argv[1:]
process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
began = time.monotonic()
deadline = threading.Timer(float(limit), process.kill)
deadline.start()
lines, spoke = [], time.monotonic()
for line in process.stdout:
    lines.append(line.strip())
    spoke = time.monotonic()
_, status, usage = os.wait4(process.pid, 0)
used = {
    "lines": lines,
    "code": os.waitstatus_to_exitcode(status),
    "late": time.monotonic() - began >= float(limit),
    "cpu": usage.ru_utime + usage.ru_stime,
    "exit": time.monotonic() - spoke,
    "bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024),
}
deadline.cancel()
print(json.dumps(used))
