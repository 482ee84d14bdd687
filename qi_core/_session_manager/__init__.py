"""Many sessions: listing, searching, copying, exporting and importing them."""
