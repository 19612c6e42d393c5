"""Fine-tuning data, beside TRL and datasets. The corpus here is JSONL with `messages`."""

import itertools
import json

import numpy as np
from harness import CORES, ROWS, SEQ_LEN, SMOL, Watch, auto_tokenizer, compare, feed_class, main, once, records_of

ROW = 4096


def _lengths():
    return np.clip(np.random.default_rng(0).lognormal(np.log(400), 1, 1_000_000), 2, ROW).astype(np.int64)


def stepfeed_packing():
    from stepfeed.plan.packing import Packer

    lengths, watch = _lengths(), Watch()
    rows = Packer(ROW, "whole", "truncate").pack(lengths, key=1).size
    return {"seconds": watch.seconds, "fill %": 100 * int(lengths.sum()) / (rows * ROW)}


def trl_packing():
    import datasets
    import pyarrow as pa
    from trl import pack_dataset

    lengths = _lengths()
    tokens = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), np.zeros(lengths.sum(), np.int8))
    dataset, watch = datasets.Dataset(pa.table({"input_ids": tokens}), fingerprint="lengths"), Watch()
    rows = len(pack_dataset(dataset, ROW, "bfd"))
    return {"seconds": watch.seconds, "fill %": 100 * int(lengths.sum()) / (rows * ROW)}


def packing(files, scratch):
    """a million log-normal lengths (median 400) into rows of 4,096; stepfeed also shuffles, TRL also copies bytes"""
    compare({"stepfeed": (stepfeed_packing,), "TRL, best fit": (trl_packing,)})


def stepfeed_chats(path, seq_len=SEQ_LEN):
    auto_tokenizer()
    Feed, watch = feed_class(), Watch()
    for _ in (feed := Feed(path, tokenizer=SMOL, seq_len=seq_len, batch_size=ROWS)):
        pass
    return watch.rate(feed.stats()["tokens"])


def datasets_chats(path, processes):
    """Only the ids: no masks, no packing and no batches."""
    import datasets

    auto, watch = auto_tokenizer(), Watch()
    tokenizer, raw = auto.from_pretrained(SMOL), datasets.Dataset.from_json(path)

    def encode(records):
        return {"input_ids": tokenizer.apply_chat_template(records["messages"])["input_ids"]}

    done = raw.map(encode, batched=True, remove_columns=raw.column_names, num_proc=processes, new_fingerprint="ids")
    return watch.rate(sum(len(chunk.flatten()) for chunk in done.data["input_ids"].chunks))


def _write(path, chats):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))
    return path


def cold(files, scratch):
    """60,000 chats (the corpus, repeated) to batches with SmolLM2, from an empty cache"""
    chats = itertools.cycle(record["messages"] for record in records_of(files))
    path = _write(scratch / "chats.jsonl", itertools.islice(chats, 60_000))
    once(stepfeed_chats, files)  # downloads the tokenizer
    contenders = {
        "stepfeed": (stepfeed_chats, path),
        "datasets.map with apply_chat_template": (datasets_chats, path, None),
        f"the same, {CORES} processes": (datasets_chats, path, CORES),
    }
    compare(contenders)


def turns(files, scratch):
    """the same 32,768 exchanges in ever longer chats: equal times mean that cost is linear in a chat's turns"""
    exchanges = list(
        itertools.islice(itertools.cycle(record["messages"][-2:] for record in records_of(files)), 1 << 15)
    )
    contenders = {}
    for size in (2, 16, 128, 1024):
        chats = ([*itertools.chain(*exchanges[at : at + size])] for at in range(0, len(exchanges), size))
        contenders[f"{size} answers a chat"] = stepfeed_chats, _write(scratch / f"{size}.jsonl", chats), 1 << 19
    compare(contenders)


if __name__ == "__main__":
    main([packing, cold, turns], globals())
