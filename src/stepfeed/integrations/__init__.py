"""Adapters for other trainers. In each, one step of the feed is one optimizer update."""
