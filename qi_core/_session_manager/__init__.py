"""Manages the sessions of a store: listing, searching, copying, exporting and importing them."""
