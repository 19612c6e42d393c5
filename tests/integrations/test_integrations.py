"""Other trainers, through the examples and against a naive loop."""

import itertools

import pytest
import torch
from support import (
    ROOT,
    chat,
    finish,
    forked_python,
    lengths_of,
    numbered,
    plain,
    run,
    start_ranks,
    texts,
    write_jsonl,
)
from support.training import naive_run, weights
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import AutoModelForCausalLM

from stepfeed import ConfigError, Feed

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Their numbers of targets differ widely, so a mean of means would show."""
    records = [chat(text, text[: 1 + n % 5 * 12]) for n, text in enumerate(texts(200, words=12))]
    return write_jsonl(tmp_path_factory.mktemp("chats") / "a.jsonl", records)


@pytest.fixture
def chat_feed(chats, pretrained):
    return lambda **options: Feed(chats, tokenizer=pretrained, seq_len=128, batch_size=6, **{"max_steps": 6} | options)


@pytest.fixture
def expected(chat_feed, pretrained):
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    naive_run(model, torch.optim.SGD(model.parameters(), 0.5), chat_feed())
    return weights(model)


@pytest.mark.parametrize("name", ["plain_loop", "stateful_loader", "with_trainer", "with_accelerate", "with_lightning"])
def test_an_example_trains_on_two_ranks_and_resumes_on_one(tmp_path, chats, pretrained, expected, name):
    example = (
        ROOT / "examples" / "integrations" / f"{name}.py",
        chats,
        "--model",
        pretrained,
        "--output",
        tmp_path,
        "--lr",
        0.5,
    )
    first = *example, "--steps", 3, "--accumulate", 2
    if name == "stateful_loader":
        forked_python(*first)
    else:
        finish(start_ranks(2, *first))
    forked_python(*example, "--steps", 6, "--accumulate", 4)
    torch.testing.assert_close(weights(tmp_path / "model"), expected, atol=1e-5, rtol=0)


def test_lightning_saves_the_trained_position_and_not_the_one_read_ahead(tmp_path, chat_feed, pretrained, expected):
    import lightning

    from stepfeed.integrations.lightning import FeedDataModule

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForCausalLM.from_pretrained(pretrained).train()

        def training_step(self, batch):
            return self.model(**batch.model_inputs(self.model)).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    options = {"max_epochs": -1, "logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = lightning.Trainer(accumulate_grad_batches=2, callbacks=[saver], limit_train_batches=4, **options)
    trainer.fit(first := Module(), datamodule=FeedDataModule(chat_feed()))
    trainer = lightning.Trainer(accumulate_grad_batches=3, enable_checkpointing=False, **options)
    trainer.fit(second := Module(), datamodule=FeedDataModule(chat_feed()), ckpt_path=tmp_path / "step=1.ckpt")
    assert trainer.global_step == 6
    for module in (first, second):
        torch.testing.assert_close(weights(module.model), expected, atol=1e-5, rtol=0)


def test_trainer_resumes_mid_run_logs_the_steps_loss_and_ends_with_the_feed(tmp_path, chat_feed, pretrained):
    from transformers import TrainingArguments

    from stepfeed.integrations.transformers import FeedTrainer

    def train(checkpoint=None, **options):
        arguments = TrainingArguments(
            tmp_path,
            use_cpu=True,
            optim="sgd",
            learning_rate=0.5,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            logging_steps=1,
            save_steps=2,
            **options,
        )
        trainer = FeedTrainer(
            AutoModelForCausalLM.from_pretrained(pretrained), arguments, feed=chat_feed(skip_steps=[1])
        )
        trainer.train(checkpoint)
        return [row["loss"] for row in trainer.state.log_history if "loss" in row]

    model = AutoModelForCausalLM.from_pretrained(pretrained)
    naive = pytest.approx(
        naive_run(model, torch.optim.SGD(model.parameters(), 0.5), chat_feed(skip_steps=[1])), abs=1e-4
    )
    assert train(gradient_accumulation_steps=3) == naive
    assert train(str(tmp_path / "checkpoint-2"), max_steps=50) == naive
    with pytest.raises(ConfigError, match="too few"):
        train(gradient_accumulation_steps=7)


@pytest.mark.parametrize("reader", [None, "compute_loss", "hook", "optimize=False"])
def test_the_trainer_spares_the_logits_unless_the_program_reads_them(tmp_path, chat_feed, pretrained, expected, reader):
    from transformers import TrainingArguments

    from stepfeed.integrations.transformers import FeedTrainer

    class WithOwnLoss(FeedTrainer):
        def compute_loss(self, model, inputs, **options):
            labels, divisor = inputs.pop("labels")[:, 1:], inputs.pop("num_items_in_batch")
            return (
                torch.nn.functional.cross_entropy(model(**inputs).logits[:, :-1].mT, labels, reduction="sum") / divisor
            )

    model, outputs = AutoModelForCausalLM.from_pretrained(pretrained), []
    if reader == "hook":
        model.register_forward_hook(lambda module, given, output: outputs.append(output))
    plain = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    trainer = (WithOwnLoss if reader == "compute_loss" else FeedTrainer)(
        model, TrainingArguments(tmp_path, use_cpu=True, **plain), feed=chat_feed(), optimize=reader != "optimize=False"
    )
    trainer.train()
    torch.testing.assert_close(weights(model), expected, atol=1e-5, rtol=0)
    assert all(output.logits is not None for output in outputs)
    batch = chat_feed()[0]
    [inputs], _ = trainer.get_batch_samples(iter([batch]), 1, "cpu")
    assert (model(**inputs).logits is None) == (reader is None)
    assert FeedTrainer.compute_loss(trainer, model, inputs, return_outputs=True)[1].logits is not None
    assert model(**batch.model_inputs(model)).logits is not None  # the program never asked for anything else


@pytest.fixture
def feed(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", numbered(lengths_of(120), pad=2000))
    return lambda **options: Feed(path, seq_len=32, batch_size=4, epochs=2, shuffle_window=1, skip_steps=[4], **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 3},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "spawn"},
    ],
    ids=str,
)
def test_a_data_loader_gives_each_step_once_and_resumes_once(feed, options):
    expected, own = run(feed(rank=1, world_size=2)), feed(rank=1, world_size=2)
    loader = DataLoader(own.as_dataset(), batch_size=None, **options)
    own.load_state_dict(feed().state_dict(8))
    assert run(loader) == expected[7:]
    assert run(loader) == expected


def test_a_data_loader_that_would_be_wrong_is_refused(feed):
    with pytest.raises(ConfigError, match="batch_size=None"):
        next(iter(DataLoader(feed().as_dataset())))
    own = feed()
    loader = DataLoader(own.as_dataset(), batch_size=None, num_workers=1, persistent_workers=True)
    next(iter(loader))
    own.load_state_dict(own.state_dict(8))
    with pytest.raises(ConfigError, match="persistent workers"):
        next(iter(loader))


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("taken", [0, 1, 5, 20])
def test_a_stateful_data_loader_resumes_on_other_ranks(feed, workers, taken):
    loader = StatefulDataLoader(feed().as_dataset(), batch_size=None, num_workers=workers)
    assert [plain(batch) for batch in itertools.islice(loader, taken)] == run(feed())[:taken]
    expected = run(feed(rank=2, world_size=3))
    resumed = StatefulDataLoader(feed(rank=2, world_size=3).as_dataset(), batch_size=None, num_workers=workers)
    resumed.load_state_dict(loader.state_dict())
    assert run(resumed) == expected[taken:]
    assert run(resumed) == expected


def test_the_feed_is_stateful_for_distributed_checkpoints(feed, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.stateful import Stateful

    saved, loaded = feed(), feed()
    list(itertools.islice(saved, 25))
    dcp.save({"feed": saved}, checkpoint_id=tmp_path / "c", no_dist=True)
    dcp.load({"feed": loaded}, checkpoint_id=tmp_path / "c", no_dist=True)
    assert isinstance(saved, Stateful)
    assert run(loaded) == run(feed())[25:]
