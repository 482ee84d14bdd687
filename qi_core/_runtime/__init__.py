"""The runtime: the front door, the loop of a turn, the tool gate, and the handle on a run."""
