"""Runs a reward function in worker processes, unless it shares state with the program."""
