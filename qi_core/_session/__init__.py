"""One session: its entries, their format, and its link to a store."""
