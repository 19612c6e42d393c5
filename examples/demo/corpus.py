"""Writes the demo's data: Python's standard library as JSONL, and a small tokenizer trained on it."""

import json
import sys
import sysconfig
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

folder, library = Path(sys.argv[1]), Path(sysconfig.get_path("stdlib"))
paths = [
    path
    for path in sorted([*library.glob("*.py"), *library.glob("*/*.py")])
    if path.parent.name not in ("test", "site-packages", "encodings")
]
texts = [text for path in paths if (text := path.read_text("utf-8", "replace")).strip()]
folder.mkdir(parents=True, exist_ok=True)
(folder / "stdlib.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

tokenizer = Tokenizer(models.BPE())
tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
alphabet = pre_tokenizers.ByteLevel.alphabet()
trainer = trainers.BpeTrainer(vocab_size=2048, special_tokens=["<eos>"], initial_alphabet=alphabet, show_progress=False)
tokenizer.train_from_iterator(texts[::4], trainer)
tokenizer.save(str(folder / "tokenizer.json"))
print(f"{len(texts)} files, {sum(map(len, texts)) / 1e6:.1f} MB, in {folder}")
