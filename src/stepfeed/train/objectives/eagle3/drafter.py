"""The EAGLE-3 drafter. Its tensors have the names that vLLM, SGLang and speculators load."""

from typing import Any, NamedTuple, cast

import msgspec
import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama

from stepfeed.models.spans import Spans, attend, attend_with_log_total, repeat_heads
from stepfeed.train.objectives.drafting.base import Drafting, DraftModel


class Norms(msgspec.Struct, kw_only=True):
    """The switches for the drafter's optional norms, named as in the exported config."""

    norm_before_fc: bool
    fc_norm: bool
    norm_before_residual: bool
    norm_output: bool


class Past(NamedTuple):
    """The keys and values of each earlier step, all `[tokens, shared heads, head size]`."""

    keys: list[Tensor]
    values: list[Tensor]


class Drafted(NamedTuple):
    """The result of drafting one token further."""

    output: Tensor  # what the head reads
    hidden: Tensor  # what the next depth reads
    past: Past


class Drafter(DraftModel):
    """A model of one Llama block that predicts the teacher's next tokens from the teacher's hidden states."""

    def __init__(self, config: Any, norms: Norms, n_layers: int, embedding: Tensor, head: Tensor, kept: Tensor) -> None:
        """`config` is a `LlamaConfig`. `n_layers` counts teacher layers."""
        super().__init__(config, embedding, head, kept)
        self.norms = norms
        size = config.hidden_size
        self.input_norm = _norm(config, n_layers * size) if norms.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList([_norm(config, size) for _ in range(n_layers)] if norms.fc_norm else [])
        self.fc = nn.Linear(n_layers * size, size, bias=False)
        self.layers = nn.ModuleList([_Block(config, norms.norm_before_residual)])
        self.norm = _norm(config, size)
        self.rotary = llama.LlamaRotaryEmbedding(config)
        self.initialise()

    def forward(self, states: Tensor, ids: Tensor, positions: Tensor, spans: Spans, depths: int) -> list[Tensor]:
        """Return each depth's output for a shifted batch, as if every position had begun a draft and guessed right."""
        hidden = self.features(states)
        past = None
        outputs = []
        for depth in range(depths):
            output, hidden, past = self.step(ids.roll(-depth, 1), hidden, positions + depth, past, spans)
            outputs.append(output)
        return outputs

    def features(self, states: Tensor) -> Tensor:
        """Project the joined states of the teacher's layers to the drafter's hidden size."""
        states = self.input_norm(states.float())
        if self.fc_norm:
            parts = zip(self.fc_norm, states.chunk(len(self.fc_norm), -1), strict=True)
            states = torch.cat([norm(part) for norm, part in parts], -1)
        return cast(Tensor, self.fc(states))

    def step(self, ids: Tensor, hidden: Tensor, positions: Tensor, past: Past | None, seen: Spans | Tensor) -> Drafted:
        """Draft one token further.

        In training, `seen` is the rows' spans, and `past` holds the earlier depths. In decoding, `seen` is a mask that
        says which of the past positions, and then of the new ones, each new position sees.
        """
        embedded = self.embed_tokens.weight[ids].float()
        hidden, past = self.layers[0](embedded, hidden, self.rotary(embedded, positions), past, seen)
        output = self.norm(hidden)
        return Drafted(output, output if self.norms.norm_output else hidden, past)

    def start_drafting(self, depths: int) -> Drafting:
        past: Past | None = None  # of the teacher's states, and never of guesses

        def draft(states: Tensor, known: list[int]) -> list[int]:
            nonlocal past
            all_positions = torch.arange(1, len(known), device=states.device)
            positions = all_positions[-states.shape[1] :]
            ids = torch.tensor([known[-len(positions) :]], device=states.device)  # each state goes with the next token
            mask = self.earlier(positions, all_positions)[None, None]
            step = self.step(ids, self.features(states), positions[None], past, mask)
            past = step.past
            drafted: list[int] = []
            while True:
                ids = self.best_ids(step.output[:, -1:])
                drafted.append(int(ids))
                if len(drafted) == depths:
                    return drafted
                mask = torch.cat([mask[:, :, -1:], mask.new_ones(1, 1, 1, 1)], -1)
                step = self.step(ids, step.hidden[:, -1:], positions[None, -1:] + len(drafted), step.past, mask)

        return draft

    def earlier(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the causal mask `[queries, keys]` for these positions, limited to any sliding window."""
        distances = queries[:, None] - keys[None]
        return (distances >= 0) & (distances < (getattr(self.config, "sliding_window", None) or torch.inf))


class _Block(nn.Module):
    """A Llama block whose attention reads a token's embedding joined to the hidden state."""

    def __init__(self, config: Any, norm_before_residual: bool) -> None:
        super().__init__()
        self._norm_before_residual = norm_before_residual
        self.input_layernorm = _norm(config, config.hidden_size)
        self.hidden_norm = _norm(config, config.hidden_size)
        self.self_attn = _Attention(config)
        self.post_attention_layernorm = _norm(config, config.hidden_size)
        self.mlp = llama.LlamaMLP(config)

    def forward(self, embedded: Tensor, hidden: Tensor, angles: Any, past: Past | None, seen: Spans | Tensor) -> Any:
        normed = self.hidden_norm(hidden)
        attended, past = self.self_attn(torch.cat([self.input_layernorm(embedded), normed], -1), angles, past, seen)
        hidden = (normed if self._norm_before_residual else hidden) + attended
        return hidden + self.mlp(self.post_attention_layernorm(hidden)), past


class _Attention(nn.Module):
    """Llama's attention over inputs of twice the hidden size, by span in training and by a mask in decoding."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._head_size = config.head_dim
        self._window = getattr(config, "sliding_window", None)
        self.q_proj = nn.Linear(2 * config.hidden_size, config.num_attention_heads * self._head_size, bias=False)
        self.k_proj = nn.Linear(2 * config.hidden_size, config.num_key_value_heads * self._head_size, bias=False)
        self.v_proj = nn.Linear(2 * config.hidden_size, config.num_key_value_heads * self._head_size, bias=False)
        self.o_proj = nn.Linear(config.num_attention_heads * self._head_size, config.hidden_size, bias=False)

    def forward(self, joined: Tensor, angles: Any, past: Past | None, seen: Spans | Tensor) -> tuple[Tensor, Past]:
        queries, keys, values = (
            project(joined).unflatten(-1, (-1, self._head_size)) for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        queries, keys = llama.apply_rotary_pos_emb(queries, keys, *angles, unsqueeze_dim=2)
        queries, keys, values = (part.to(values.dtype).flatten(0, 1) for part in (queries, keys, values))
        past = Past([keys], [values]) if past is None else Past([*past.keys, keys], [*past.values, values])
        if isinstance(seen, Spans):
            attended = _attend_in_training(queries, past, seen, self._window)
        else:
            past = Past([torch.cat(past.keys)], [torch.cat(past.values)])
            queries, keys, values = (part.transpose(0, 1)[None] for part in (queries, past.keys[0], past.values[0]))
            attended = nn.functional.scaled_dot_product_attention(queries, keys, values, seen, enable_gqa=True)
            attended = attended.transpose(1, 2)
        return self.o_proj(attended.reshape(*joined.shape[:2], -1)), past


def _attend_in_training(queries: Tensor, past: Past, spans: Spans, window: int | None) -> Tensor:
    """Let each draft attend to the first depth of its span so far, and to its own position at each later depth."""
    if len(past.keys) == 1:
        return attend(queries, past.keys[0], past.values[0], spans, window=window)
    from_span, log_total = attend_with_log_total(queries, past.keys[0], past.values[0], spans, window)
    heads, size = queries.shape[1:]
    depth_scores = [(queries.float() * repeat_heads(keys, heads)).sum(-1) / size**0.5 for keys in past.keys[1:]]
    # In one softmax, the whole span counts as a single key whose score is the log of its total.
    shares = torch.stack([log_total, *depth_scores]).softmax(0)[..., None]
    attended = shares[0] * from_span
    for share, values in zip(shares[1:], past.values[1:], strict=True):
        attended = attended + share * repeat_heads(values, heads)
    return attended.to(queries.dtype)


def _norm(config: Any, size: int) -> nn.Module:
    return cast(nn.Module, llama.LlamaRMSNorm(size, config.rms_norm_eps))
