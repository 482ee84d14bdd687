"""Helpers that several built-in plugins use."""
