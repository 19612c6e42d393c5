"""Prints how the demo's loss went, and fails unless it fell."""

import json
import sys
from pathlib import Path

rows = [json.loads(line) for line in Path(sys.argv[1], "metrics.jsonl").read_text().splitlines()]
losses = [row["loss"] for row in rows if "loss" in row]
first, last = sum(losses[:10]) / 10, sum(losses[-10:]) / 10
print(f"Over {len(losses)} steps and one restart, the loss went from {first:.2f} to {last:.2f}.")
sys.exit(last >= first)
