"""From a branch of entries to the messages of a request, and the ways to make those smaller."""
