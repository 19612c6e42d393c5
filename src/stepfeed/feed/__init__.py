"""The public face: wires the parts together, reads ahead, saves state."""
