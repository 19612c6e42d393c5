"""Draws coloured shapes, and writes chats that describe them in a fixed form. A tenth of the chats have no image."""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "orange", "purple", "black")
SIDES = {"triangle": 3, "square": 4, "circle": 90}


def chat(folder, number, dice):
    colour, shape, count = dice.choice(COLOURS), dice.choice(list(SIDES)), dice.randint(1, 3)
    if number % 10 == 9:
        question, images = f"Log this: {count} {colour} {shape}(s).", []
    else:
        image = Image.new("RGB", (360, dice.randint(160, 360)), "white")
        for place in dice.sample(range(3), count):
            circle = (60 + 120 * place, dice.randint(60, image.height - 60), dice.randint(35, 55))
            ImageDraw.Draw(image).regular_polygon(circle, SIDES[shape], fill=colour)
        image.save(folder / f"{number}.png")
        question, images = "<image>Log this.", [f"{number}.png"]
    answer = f"shape={shape}; colour={colour}; count={count}"
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
        "images": images,
    }


if __name__ == "__main__":
    folder, dice = Path(sys.argv[1]), random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for name, numbers in (("train", range(60)), ("test", range(60, 70))):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(chat(folder, n, dice)) + "\n" for n in numbers))
