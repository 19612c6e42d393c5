"""The recipe's sections for the built-in objectives. Each objective's page in docs describes its keys."""

from typing import Annotated, Literal

import msgspec

Count = Annotated[int, msgspec.Meta(ge=1)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Server = Literal["vllm", "sglang"]


class Eagle3(msgspec.Struct, kw_only=True):
    """The keys of `train.eagle3`."""

    depths: Count = 3
    decay: Amount = 1.0
    draft_vocab_size: Count = 32000
    vocabulary: str | None = None
    block: dict[str, Count] = {}
    norm_before_fc: bool = True
    fc_norm: bool = False
    norm_before_residual: bool | None = None  # true unless the server lacks it
    norm_output: bool = True
    server: Server = "vllm"
    start_from: str | None = None

    def __post_init__(self) -> None:
        if self.server == "sglang" and self.norm_before_residual:
            raise ValueError("SGLang cannot serve a drafter with norm_before_residual")
        if self.server == "sglang" and "sliding_window" in self.block:
            raise ValueError("SGLang ignores the sliding_window of an EAGLE-3 drafter")
        if self.norm_before_residual is None:
            self.norm_before_residual = self.server == "vllm"


class Dflash(msgspec.Struct, kw_only=True):
    """The keys of `train.dflash`."""

    block_size: Annotated[int, msgspec.Meta(ge=2, le=128)] = 16
    layers: Count = 5
    anchors: Count = 512
    loss: Literal["ce", "kl"] = "ce"
    weights: Literal["dpace", "decay"] | None = None  # the default depends on the loss
    draft_vocab_size: Count | None = None
    vocabulary: str | None = None
    block: dict[str, Count] = {}
    mask_token_id: Annotated[int, msgspec.Meta(ge=0)] | None = None
    server: Server = "vllm"
    start_from: str | None = None

    def __post_init__(self) -> None:
        if self.loss == "kl" and self.weights == "dpace":
            raise ValueError("The weights dpace need the loss ce")
        self.weights = self.weights or ("dpace" if self.loss == "ce" else "decay")


class Grpo(msgspec.Struct, kw_only=True):
    """The keys of `train.grpo`."""

    loss: Literal["grpo", "gspo", "cispo"] = "grpo"
    updates: Count = 1
    clip: Amount | None = None
    clip_high: Amount | None = None
    max_weight: Amount = 5.0
    kl: Amount = 0.0

    def __post_init__(self) -> None:
        if self.clip is None:  # the ranges of the methods' papers
            self.clip, usual_high = {"grpo": (0.2, None), "gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0)}[self.loss]
            self.clip_high = usual_high if self.clip_high is None else self.clip_high


class Dpo(msgspec.Struct, kw_only=True):
    """The keys of `train.dpo`."""

    loss: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"
    beta: Positive | None = None  # the default depends on the loss
    margin: Amount | None = None

    def __post_init__(self) -> None:
        if self.margin is not None and self.loss != "simpo":
            raise ValueError("Only the loss simpo has a margin")


class Kto(msgspec.Struct, kw_only=True):
    """The keys of `train.kto`."""

    beta: Positive = 0.1
    desirable_weight: Amount = 1.0
    undesirable_weight: Amount = 1.0


class Reward(msgspec.Struct, kw_only=True):
    """The keys of `train.reward`."""

    center: Amount = 0.0


class Distill(msgspec.Struct, kw_only=True):
    """The keys of `train.distill`."""

    divergence: Literal["forward", "reverse"] = "forward"
    temperature: Positive = 1.0
    lm_weight: Share = 0.0
    ignore_padding_ids: bool = False
