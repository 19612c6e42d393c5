"""Encodes a recipe's data into the cache ahead of training, on this machine or on a Ray cluster."""
