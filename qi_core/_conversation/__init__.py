"""From a branch to what fits in a request: its messages, their size, and making them smaller."""
