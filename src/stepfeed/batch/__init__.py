"""Gathering spans into the arrays of a batch."""
