"""Running subagents: sessions that work for another, on the same loop."""
