"""Has the teacher answer questions, greedily. A drafter learns best from the text that it will have to predict.

python answers.py questions.jsonl chats.jsonl [--url http://127.0.0.1:8000]
"""

import argparse
import itertools
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TEACHER, LONGEST, AT_ONCE = "HuggingFaceTB/SmolLM2-135M-Instruct", 192, 64


def from_server(url, chats):
    def answer(messages):
        body = {"model": TEACHER, "messages": messages, "temperature": 0, "max_tokens": LONGEST}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=3600) as reply:
            return json.load(reply)["choices"][0]["message"]["content"]

    with ThreadPoolExecutor(AT_ONCE) as threads:
        yield from threads.map(answer, chats)


def from_transformers(chats):
    from transformers import pipeline

    generate = pipeline("text-generation", TEACHER, dtype="float32", batch_size=AT_ONCE // 4)
    generate.tokenizer.pad_token, generate.tokenizer.padding_side = generate.tokenizer.eos_token, "left"
    for start in range(0, len(chats), AT_ONCE):
        for replies in generate(chats[start : start + AT_ONCE], do_sample=False, max_new_tokens=LONGEST):
            yield replies[0]["generated_text"][-1]["content"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="JSON lines with a `question` each, as GSM8K has them")
    parser.add_argument("chats", type=Path)
    parser.add_argument("--url", help="a vLLM server of the teacher, which is faster")
    parser.add_argument("--limit", type=int, help="the number of questions")
    args = parser.parse_args()
    with args.questions.open() as lines:
        chats = [[{"role": "user", "content": json.loads(n)["question"]}] for n in itertools.islice(lines, args.limit)]
    args.chats.parent.mkdir(parents=True, exist_ok=True)
    with args.chats.open("w", buffering=1) as out:
        for chat, text in zip(
            chats, from_server(args.url, chats) if args.url else from_transformers(chats), strict=True
        ):
            print(json.dumps({"messages": [*chat, {"role": "assistant", "content": text}]}), file=out)
