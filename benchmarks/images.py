"""Images, beside a `DataLoader` with the same processor. The corpus here is JSONL with `messages`.

Each chat gets one made-up JPEG of 400 to 1,200 pixels a side.
"""

import itertools
import json
import random
from pathlib import Path

import numpy as np
from harness import Watch, compare, feed_class, main, records_of

SMOLVLM, WORKERS = "HuggingFaceTB/SmolVLM-256M-Instruct", 2


def _album(files, scratch, count):
    from PIL import Image

    dice, noise = random.Random(0), np.random.default_rng(0)
    with open(scratch / "album.jsonl", "w") as out:
        for number, record in zip(range(count), itertools.cycle(records_of(files))):
            coarse = Image.fromarray(noise.integers(0, 256, (64, 64, 3), np.uint8))
            coarse.resize((dice.randint(400, 1200), dice.randint(400, 1200))).save(scratch / f"{number}.jpg")
            print(json.dumps({"messages": record["messages"], "image": f"{number}.jpg"}), file=out)
    return scratch / "album.jsonl"


def _processor(splits):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=splits)


def _rates(batches, count):
    """`batches` give their images, tokens and positions. The rate is that after the first four."""
    began, totals, watch = Watch(), np.zeros(3, int), None
    for number, counts in enumerate(batches):
        if number == 0:
            first = began.seconds
        totals, watch = (totals + counts, watch) if number > 3 else (totals, Watch())
        if totals[0] >= count:
            return {"images/s": totals[0] / watch.seconds, "fill %": 100 * totals[1] / totals[2], "first batch": first}
    raise AssertionError("too few images")


def stepfeed_images(path, splits, seq_len, count):
    """From an empty cache."""
    feed_type, processor = feed_class(), _processor(splits)

    def batches():
        with feed_type(path, processor=processor, seq_len=seq_len, batch_size=1, workers=WORKERS) as feed:
            for batch in feed:
                assert batch["pixel_values"].shape[-2:] == (512, 512)
                yield len(batch.fields["image_sizes"]), int(batch.token_mask.sum()), seq_len

    return _rates(batches(), count)


def loader_images(path, splits, rows, count):
    """The usual collate function: it pads a batch to its longest record, and masks nothing."""
    import torch
    from PIL import Image

    processor = _processor(splits)

    def collate(records):
        texts = []
        for record in records:
            turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in record["messages"]]
            turns[0]["content"].insert(0, {"type": "image"})
            texts.append(processor.apply_chat_template(turns))
        pictures = [[Image.open(Path(path).with_name(record["image"]))] for record in records]
        return dict(processor(text=texts, images=pictures, padding=True, return_tensors="pt"))

    records = list(records_of([path]))
    loader = torch.utils.data.DataLoader(records, rows, shuffle=True, num_workers=WORKERS, collate_fn=collate)

    def batches():
        for batch in loader:
            yield len(mask := batch["attention_mask"]), int(mask.sum()), mask.numel()

    return _rates(batches(), count)


def _both(path, splits, seq_len, rows, count):
    contenders = {
        f"stepfeed, {WORKERS} workers": (stepfeed_images, path, splits, seq_len, count),
        f"DataLoader, {WORKERS} workers": (loader_images, path, splits, rows, count),
    }
    compare(contenders, "images/s")


def one_tile(files, scratch):
    """SmolVLM's processor without splitting, into rows of 2,048"""
    _both(_album(files, scratch, 600), False, 2048, 8, 320)


def tiles(files, scratch):
    """SmolVLM's processor as it comes, with up to 17 tiles an image, into rows of 8,192, its context"""
    _both(_album(files, scratch, 600), True, 8192, 6, 120)


if __name__ == "__main__":
    main([one_tile, tiles], globals())
