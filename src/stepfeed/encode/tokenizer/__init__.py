"""Tokenizers from wherever users keep them, behind one interface."""
