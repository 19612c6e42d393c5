"""A task that a small model learns in minutes: to answer with the last word of a list, and nothing else.

python last_word.py FOLDER writes the prompts. The held-out ones are made of other words.
"""

import json
import random
import sys
from pathlib import Path

TRAIN = "apple river stone cloud tiger paper music bread chair green horse light ocean table water money night glass"
TRAIN += " bird door fire gold hand king lake moon rain salt ship snow star tree wind wolf book city farm milk road"
TEST = "lemon candle forest mirror rabbit silver window yellow garden bridge coffee doctor engine flower island pencil"


def reward(record, episode):
    return float(episode.stop_reason == "stop" and episode.text.strip(" .\"'").lower() == record["answer"])


def records(words, count):
    dice = random.Random(0)
    for _ in range(count):
        chosen = dice.sample(words.split(), dice.randint(2, 4))
        question = f"Last word of: {' '.join(chosen)}"
        yield {"system": "Answer in one word.", "question": question, "answer": chosen[-1]}


if __name__ == "__main__":
    (folder := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for name, words, count in (("train", TRAIN, 2000), ("test", TEST, 100)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records(words, count)))
