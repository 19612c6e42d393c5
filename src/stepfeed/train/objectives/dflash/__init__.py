"""The objective that trains a DFlash drafter, which drafts a whole block in one pass."""
