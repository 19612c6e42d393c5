"""Images with transformers' processors and models: in training, for a teacher, and in rollouts."""

import base64
import io
import json
import random

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from support import SMOLVLM, chat, finish, start_ranks, write_jsonl
from support.images import album, encoded, noise, own_inputs, token_losses
from support.stub_vllm import StubVllm
from support.teachers import STATES, spans_in
from support.training import CONFIG, invoke, losses
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from stepfeed import ConfigError, EngineError, Feed, StepfeedWarning
from stepfeed.images import Processor, TransformersProcessor
from stepfeed.models import optimize
from stepfeed.teacher import Teacher


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_losses_as_alone(feed, model, alone, steps, atol=1e-4):
    """`alone` gives a line's own inputs."""
    checked = 0
    for batch in map(feed.__getitem__, range(steps)):
        packed = token_losses(model, batch.model_inputs(model, labels=False))
        for span in feed.explain(batch.step):
            own, checked = packed[span.row, span.start : span.start + span.length - 1], checked + bool(span.start)
            torch.testing.assert_close(own, token_losses(model, alone(span.line))[0], atol=atol, rtol=1e-4)
    assert checked, "no row had two spans"


def test_ids_and_pixels_equal_smolvlms_own_for_each_shared_record(shared_data):
    path, processor = shared_data / "multimodal" / "chat_derived.jsonl", AutoProcessor.from_pretrained(SMOLVLM)
    records, seen = read(path), 0
    with Feed(path, processor=SMOLVLM, seq_len=2048, batch_size=1) as feed:
        for batch in feed:
            tiles = 0
            for span in feed.explain(batch.step):
                record, own = records[span.line - 1], slice(span.start, span.start + span.length)
                theirs = own_inputs(
                    processor, record["messages"], [Image.open(path.parent / name) for name in record["images"]]
                )
                assert batch["input_ids"][0, own].tolist() == theirs["input_ids"][0].tolist()
                for key in ("pixel_values", "pixel_attention_mask"):
                    assert torch.equal(batch[key][:, tiles : tiles + theirs[key].shape[1]], theirs[key])
                answers = [f" {message['content']}<end_of_utterance>" for message in record["messages"][1::2]]
                assert processor.decode(batch["input_ids"][0, own][batch.loss_mask[0, own]]) == "".join(answers)
                tiles, seen = tiles + theirs["pixel_values"].shape[1], seen + 1
            assert tiles == batch["pixel_values"].shape[1]
    assert seen == len(records) == 14


def test_smolvlms_losses_in_a_packed_row_equal_those_of_the_records_alone(shared_data):
    path, ours = (
        shared_data / "multimodal" / "chat_derived.jsonl",
        TransformersProcessor(SMOLVLM, do_image_splitting=False),
    )
    records, model = read(path), AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype="float32")
    del model.model.vision_model.encoder.layers[2:]  # they see one image at a time, and take most of the test's time

    def alone(line):
        return own_inputs(
            ours.loaded,
            records[line - 1]["messages"],
            [Image.open(path.parent / name) for name in records[line - 1]["images"]],
        )

    with Feed(path, processor=ours, seq_len=220, batch_size=1) as feed:
        assert_losses_as_alone(feed, model, alone, steps=1, atol=1e-3)


def test_placeholders_are_foretold_for_any_size_from_few_blank_images(vlm):
    theirs, ours, dice, runs = AutoProcessor.from_pretrained(vlm), TransformersProcessor(vlm), random.Random(0), []
    run, ours._run = ours._run, lambda images: runs.append(1) or run(images)
    for size in [(1, 1), (1, 900), (900, 1), *((dice.randint(1, 300), dice.randint(1, 300)) for _ in range(300))]:
        ids = theirs(text="<image>", images=[Image.new("RGB", size)], add_special_tokens=False)["input_ids"][0]
        assert theirs.tokenizer.encode(ours.placeholder(*size, "<image>"), add_special_tokens=False) == ids
    assert len(runs) < 10


@pytest.mark.parametrize("escapes", [False, True])
def test_text_and_images_of_many_sizes_pack_together(tmp_path, vlm, escapes):
    (path, images), processor = album(tmp_path, 12), AutoProcessor.from_pretrained(vlm)
    records, model = read(path), AutoModelForImageTextToText.from_pretrained(vlm)
    with Feed(path, processor=processor, seq_len=256, batch_size=2, escape_special_tokens=escapes) as feed:
        assert_losses_as_alone(
            feed, model, lambda line: own_inputs(processor, records[line - 1]["messages"], images[line]), 2
        )
        with pytest.raises(ConfigError, match="would ignore them"):
            feed[0].model_inputs(AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG)))
    with Feed(
        [chat("<image> <|im_start|>", "A") | {"images": [encoded(noise(0))]}],
        processor=processor,
        seq_len=99,
        batch_size=1,
        escape_special_tokens=escapes,
    ) as feed:
        assert (feed[0]["input_ids"] == 1).sum() == 2 - escapes and feed[0].pixels


def other_family(kind, tokenizer):
    """A tiny model, its processor, and a function from text and images to its own inputs."""
    import transformers

    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image>"}
    tokenizer = type(tokenizer).from_pretrained(tokenizer.name_or_path, extra_special_tokens=marks)
    text = {key: value for key, value in CONFIG.items() if key != "model_type"} | {
        "vocab_size": 400,
        "num_key_value_heads": 2,
        "initializer_range": 0.2,
    }
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": 4,
    }
    ids = {"image_token_id": tokenizer.image_token_id}
    if kind == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
        processor = transformers.LlavaProcessor(images, tokenizer, 4, "default", num_additional_image_tokens=1)
    elif kind == "gemma3":
        text, ids["mm_tokens_per_image"] = text | {"head_dim": 16}, 4
        processor = transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16}), tokenizer, image_seq_length=4
        )
    else:
        text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
        vision, processor = (
            {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4},
            QwenImages(tokenizer),
        )
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(kind, text_config=text, vision_config=vision, **ids)
    )
    for parameter in model.parameters():  # Gemma's projector starts at zero
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval(), processor, tokenizer


class QwenImages(Processor):
    """Qwen2-VL's own processor needs torchvision for its videos, so this wraps that of its images."""

    version, flags = "1", ("mm_token_type_ids",)

    def __init__(self, tokenizer):
        from transformers import Qwen2VLImageProcessorPil

        self.images, self.tokenizer = Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=512), tokenizer

    def tokens(self, width, height):
        return self.images.get_number_of_image_patches(height, width, {}) // 4

    def process(self, image):
        return self.images([image], return_tensors="np")

    def __call__(self, text, images, **options):
        for image in images[0] if images else ():
            text = [text[0].replace("<image>", "#" * self.tokens(*image.size), 1)]
        ids = self.tokenizer([text[0].replace("#", "<image>")], **options)["input_ids"]
        pixels = self.images(images[0], return_tensors="pt") if images else {}
        return {"input_ids": ids, "mm_token_type_ids": (ids == self.tokenizer.image_token_id).long(), **pixels}


@pytest.mark.parametrize("kind", ["llava", "gemma3", "qwen2_vl"])
def test_other_families_get_their_flags_and_positions_in_packed_rows_also_once_optimized(oracle, kind):
    model, processor, tokenizer = other_family(kind, oracle)
    images = {line: [noise(line + n, 8 * line, 8 + 8 * n) for n in range(line % 3)] for line in range(1, 9)}
    records = [
        {"text": f"n{line} " + "<image> a " * len(own), "images": list(map(encoded, own))}
        for line, own in images.items()
    ]

    def alone(line):
        text = records[line - 1]["text"].replace("<image>", getattr(processor, "image_token", "")) + tokenizer.eos_token
        return processor(
            text=[text], images=[images[line]] if images[line] else None, return_tensors="pt", add_special_tokens=False
        )

    with Feed(records, processor=processor, tokenizer=tokenizer, seq_len=100, batch_size=4) as feed:
        assert_losses_as_alone(feed, model, alone, 1)
        batch = feed[0]
        own_loss = model(**batch.model_inputs(model)).loss
        assert_losses_as_alone(feed, optimize(model), alone, 1)
        outputs = model(**batch.model_inputs(model))
    assert outputs.logits is None
    torch.testing.assert_close(outputs.loss, own_loss)


def test_a_rank_without_images_runs_the_tower_at_no_loss_when_another_has_one(vlm):
    model, records = (
        AutoModelForImageTextToText.from_pretrained(vlm),
        [{"text": "a b", "image": encoded(noise(0))}, *[{"text": "c d e"}] * 3],
    )
    options = {"processor": vlm, "seq_len": 64, "batch_size": 2, "packing": "none", "shuffle": False}
    with Feed(records, rank=1, world_size=2, **options) as feed:
        mixed, plain = feed
    found = []
    for batch, blank in ((mixed, None), (mixed, False), (plain, None), (plain, True)):
        model.zero_grad(), (loss := model(**batch.model_inputs(model, blank_image=blank)).loss).backward()
        tower = model.model.vision_model.embeddings.patch_embedding.weight.grad
        found.append((loss.item() * batch.loss_divisor, tower is not None))
        assert tower is None or not tower.any()
    assert [used for _, used in found] == [True, False, False, True]
    np.testing.assert_allclose([loss for loss, _ in found], found[0][0], rtol=1e-5)


def recipe_in(folder, vlm, **train):
    (folder / "data").mkdir(exist_ok=True)
    path, _ = album(folder / "data", 3, most=1)
    write_jsonl(path, [*read(path), *(chat(f"q{n}", f"a{n}") for n in range(5))])
    data = {
        "sources": str(path),
        "processor": {"name": str(vlm), "image_mean": [0.1] * 3},
        "seq_len": 80,
        "batch_size": 2,
        "packing": "none",
        "max_steps": 6,
    }
    train = {
        "model": str(vlm),
        "lr": 0.01,
        "eps": 1e-5,
        "device": "cpu",
        "tensorboard": False,
        "output_dir": "out",
    } | train
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"data": data, "train": train}))
    return folder / "recipe.yaml"


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_training_on_ranks_of_which_some_have_no_image_equals_training_on_one(tmp_path, vlm, parallel):
    recipe = recipe_in(tmp_path, vlm, parallel=parallel)
    with Feed.from_recipe(recipe) as feed:
        assert {sum(map(bool, batch.fields["image_sizes"])) for batch in feed} >= {0, 1}
    invoke("train", recipe, "--set", "train.output_dir=one"), invoke("train", recipe, "--stop-at", 1)
    finish(start_ranks(2, "-m", "stepfeed", "train", recipe))
    assert losses(tmp_path / "out") == pytest.approx(losses(tmp_path / "one"), rel=1e-4)
    assert list(AutoProcessor.from_pretrained(tmp_path / "out" / "model").image_processor.image_mean) == [0.1] * 3


def test_a_frozen_part_stays_as_it_is(tmp_path, vlm):
    invoke("train", recipe_in(tmp_path, vlm, freeze=["vision_model"]))
    before, after = (
        AutoModelForImageTextToText.from_pretrained(folder).state_dict() for folder in (vlm, tmp_path / "out" / "model")
    )
    assert {torch.equal(before[name], after[name]) == ("vision_model" in name) for name in before} == {True}
    with pytest.raises(ConfigError, match="Did you mean 'vision_model'"):
        invoke("train", recipe_in(tmp_path, vlm, freeze=["vision_mode"]))


def test_an_embedded_teacher_sees_the_images_and_its_cache_tells_them_apart(vlm):
    processor, model, images = (
        AutoProcessor.from_pretrained(vlm),
        AutoModelForImageTextToText.from_pretrained(vlm),
        [noise(0), noise(1)],
    )
    records = [chat("<image>", "A") | {"images": [encoded(image)]} for image in images]
    for _ in ("cold", "warm"):
        teacher = Teacher(vlm, layers=[1], dtype="float32", cache=True)
        with Feed(
            records, processor=vlm, teacher=teacher, seq_len=80, batch_size=2, packing="none", shuffle=False
        ) as feed:
            batch = feed[0]
        for (row, span), image in zip(spans_in(batch), images, strict=True):
            theirs = model(
                **own_inputs(processor, records[0]["messages"], [image]), output_hidden_states=True
            ).hidden_states[1]
            torch.testing.assert_close(batch[STATES[0]][row][span], theirs[0].detach())
    assert feed.stats()["teacher"]["cached"] == 2 and batch.shifted().pixels.keys() == {
        "pixel_values",
        "pixel_attention_mask",
    }


def opened(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def test_only_records_with_images_go_to_the_teachers_chat_endpoint_and_its_ids_are_checked(tmp_path, vlm):
    (path, _), processor = album(tmp_path, 6), AutoProcessor.from_pretrained(vlm)
    server = StubVllm(vlm, tmp_path / "transfer", [1, 2], 16)

    def tokenize(messages):
        urls = [part["image_url"]["url"] for part in messages[0]["content"] if part["type"] == "image_url"]
        text = "<image>" * len(urls) + messages[0]["content"][-1]["text"]
        ids = own_inputs(processor, [{"role": "user", "content": text}, messages[1]], list(map(opened, urls)))[
            "input_ids"
        ]
        return ids[0].tolist()[: -1 if "n4" in text else None]

    server.tokenize, teacher = tokenize, Teacher(vlm, layers=[1], urls=server.url, shared_storage_path=server.folder)
    with Feed(path, processor=vlm, teacher=teacher, seq_len=999, batch_size=1) as feed:
        with pytest.warns(StepfeedWarning, match=":4 without states.*other token ids"):
            batch = feed[0]
    server.close()
    assert not any(body.get("continue_final_message") or body.get("add_generation_prompt") for body in server.bodies)
    assert sorted("messages" in body for body in server.bodies) == [False] * 2 + [True] * 4
    assert (
        len(list(spans_in(batch))) == 5
        and (batch["input_ids"] == processor.image_token_id).sum() == 4 * batch["pixel_values"].shape[1]
    )


def test_rollouts_generate_from_images_and_their_batches_have_the_pixels(arena, vlm):
    (path, images), model = album(arena.folder, 4), AutoModelForImageTextToText.from_pretrained(vlm)
    options = {
        "model": vlm,
        "processor": vlm,
        "sources": path,
        "seq_len": 256,
        "reward": lambda *_: 0,
        "groups_per_step": 4,
    }
    batch = next(rollouts := arena.rollouts(**options))
    logprobs, generated = -token_losses(model, batch.model_inputs(model, labels=False)), batch.loss_mask[:, 1:]
    torch.testing.assert_close(batch["logprobs"][:, 1:][generated], logprobs[generated], atol=1e-4, rtol=1e-4)
    processor, records = AutoProcessor.from_pretrained(vlm), read(path)
    theirs = [
        own_inputs(processor, records[span.line - 1]["messages"][:1], images[span.line], add_generation_prompt=True)
        for span in rollouts.explain(0)
    ]
    for (row, span), own in zip(spans_in(batch), theirs, strict=True):
        assert batch["input_ids"][row][span & ~batch.loss_mask[row]].tolist() == own["input_ids"][0].tolist()
    for file in arena.folder.glob("*.png"):
        file.unlink()
    assert torch.equal(
        rollouts[0]["pixel_values"], torch.cat([own["pixel_values"] for own in theirs if "pixel_values" in own], 1)
    )


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_server_gets_one_marker_and_a_typed_url_for_each_image_and_its_expansion_is_checked(arena, vlm, kind):
    processor, server, sent = AutoProcessor.from_pretrained(vlm), arena.server(kind), []
    files = [encoded(noise(0), format) for format in ("JPEG", "PNG", "WEBP")] + [
        encoded(noise(0).convert("CMYK"), "JPEG")
    ]

    def expand(ids, urls):
        sent.extend(urls)
        return processor(text=processor.decode(ids), images=list(map(opened, urls)), add_special_tokens=False)[
            "input_ids"
        ][0]

    server.model, server.expand = str(vlm), expand
    records = [
        {
            "question": "<image>" * 4,
            "images": [f"data:image/gif;base64,{base64.b64encode(data).decode()}" for data in files],
        }
    ]
    rollouts = arena.rollouts(server, model=vlm, processor=vlm, sources=records, seq_len=400, reward=lambda *_: 0)
    [episode] = rollouts.evaluate(records)
    assert [url.partition(";")[0] for url in sent] == [f"data:image/{name}" for name in ("jpeg", "png", "webp", "png")]
    assert server.requests[0][0] == episode.input_ids[: -len(episode.tokens)]
    with pytest.warns(StepfeedWarning, match="is damaged"):
        assert not rollouts.evaluate([{"question": "Q", "image": encoded(noise(0, 64, 64))[:200]}])
    server.expand = lambda ids, urls: ids
    with pytest.raises(EngineError, match="other tokens of an image"):
        rollouts.evaluate(records)
