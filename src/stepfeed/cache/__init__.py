"""Encoded chunks on disk."""
