"""One training loop, with the objective plugged in."""
