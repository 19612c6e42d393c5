"""Talking to inference: one interface, and one pool with retries and failover."""
