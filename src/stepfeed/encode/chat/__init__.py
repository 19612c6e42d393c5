"""Conversations to text with targets, from any unmodified chat template."""
