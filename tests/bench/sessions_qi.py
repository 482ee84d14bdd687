"""The same as sessions_ours.py, in the environment of qi-coding-agent."""

import sys
import time
from pathlib import Path

from qi_agent.session import SessionStore

job, folder, prefix, expected = sys.argv[1:]
began = time.process_time()
store = SessionStore(Path(folder))
found = store.list() if job == "list" else store.get(prefix).entries
print(time.process_time() - began)
assert len(found) == int(expected) + (job != "list")  # its entries include the header
