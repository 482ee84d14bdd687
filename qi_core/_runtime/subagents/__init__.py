"""Runs subagents, behind the interface in `peers.py`. Imports run in this order:

- `api`: the `Subagents` that a host, a tool or a hook of the parent gets.
- `supervisor`: the parent's side, which starts subagents and reads what they send.
- `task`: one subagent's side, which holds its lease and runs its turns on the same loop.
- `messages`: the text in which a model is told what another agent said.
"""
