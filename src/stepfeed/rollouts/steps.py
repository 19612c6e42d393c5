"""Turns episodes into documents, which is how the journal stores them."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import xxhash

from stepfeed.documents import Documents, Ragged, offsets_of, ranges
from stepfeed.encode.assemble import DocumentGroup, assemble
from stepfeed.rollouts.episode import NOT_GENERATED, Episode, prompt_of, sequences_of
from stepfeed.rollouts.prompts import Prompt

EXPERTS = "routed_experts"
_EPSILON = 1e-5
_STORED_FIELDS = ("stop_reason", "text", "seconds", "first_token_seconds", "drafts")


def documents_of(group: int, prompt: Prompt, episodes: Sequence[Episode]) -> Documents:
    """Return a document for each sequence of a group, with its episode's advantage. `lines` has the group's number."""
    rewards = np.array([episode.reward for episode in episodes], np.float64)
    advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + _EPSILON) if len(rewards) > 1 else 0 * rewards
    sequences = [sequence for episode in episodes for sequence in sequences_of(episode)]
    numbers = [number for number, episode in enumerate(episodes) for _ in sequences_of(episode)]
    lengths = [len(sequence.input_ids) for sequence in sequences]
    columns = {
        name: Ragged.of([getattr(sequence, name) for sequence in sequences], dtype).values
        for name, dtype in (("input_ids", np.int64), ("logprobs", np.float32), ("versions", np.int32))
    }
    columns["loss_mask"] = columns["versions"] != NOT_GENERATED
    columns["advantages"] = np.where(columns["loss_mask"], advantages[numbers].repeat(lengths), 0).astype(np.float32)
    shared: dict[str, Any] = {"group": group}
    shared |= {name: getattr(prompt, name) for name in ("source", "file", "line", "epoch")}
    if routed := [sequence.routed_experts for sequence in sequences if sequence.routed_experts is not None]:
        # The engine never reads an episode's last token, so that token has no experts.
        padded = [part for experts in routed for part in (experts, np.full_like(experts[:1], -1))]
        by_token = np.concatenate(padded).astype("<i2")
        columns[EXPERTS] = by_token.reshape(-1).view(f"V{by_token[0].nbytes}")  # opaque, to be gathered as one value
        shared["experts"] = by_token.shape[1:]
    attachments = []
    for sequence, number in zip(sequences, numbers, strict=True):
        of_episode = {"episode": number, "reward": episodes[number].reward, "advantage": float(advantages[number])}
        fields = {name: getattr(sequence, name) for name in _STORED_FIELDS}
        attachments.append(shared | of_episode | {"images": _stored_images(sequence)} | fields)
    documents = DocumentGroup(list(range(len(sequences))), columns, offsets_of(lengths))
    return assemble([documents], [group] * len(sequences), attachments, {}, ())


def have_no_advantage(groups: Collection[Documents]) -> bool:
    """Return whether the groups' rewards differ, and yet each group has only one episode to compare."""
    lasts = [attachments_of(documents, len(documents) - 1) for documents in groups]
    are_single = all(last.get("episode") == 0 for last in lasts)
    return are_single and len({last["reward"] for last in lasts}) > 1


def fingerprint_of(documents: Documents) -> str:
    """Return a hash of all that training takes from the documents."""
    arrays = (documents.tokens[name] for name in ("input_ids", "logprobs", "versions", "advantages"))
    return xxhash.xxh3_128_hexdigest(b"".join(array.tobytes() for array in arrays))


def image_names(documents: Documents) -> set[str]:
    return {name for number in range(len(documents)) for name, _, _ in attachments_of(documents, number)["images"]}


def _stored_images(episode: Episode) -> list[tuple[str, int, int]]:
    """Return the digest, the width and the height of each image of the episode's prompt."""
    media = prompt_of(episode).media
    return [(name, *picture[1:]) for name, picture in zip(media.names, media.pictures, strict=True)] if media else []


def joined(parts: Sequence[tuple[Documents, Sequence[int]]]) -> Documents:
    """Return the chosen documents of each part, end to end."""
    groups = []
    lines: list[int] = []
    attachments = []
    for documents, chosen in parts:
        lengths = documents.lengths[list(chosen)]
        places = ranges(documents.offsets[list(chosen)], lengths)
        columns = {name: column[places] for name, column in documents.tokens.items()}
        groups.append(DocumentGroup(list(range(len(lines), len(lines) + len(chosen))), columns, offsets_of(lengths)))
        lines += documents.lines[list(chosen)].tolist()
        attachments += [attachments_of(documents, number) for number in chosen]
    return assemble(groups, lines, attachments, {}, ())


def attachments_of(documents: Documents, number: int) -> dict[str, Any]:
    assert documents.attachments is not None
    return dict(json.loads(documents.attachments.at(number).tobytes()))


def versions_in(documents: Documents, start: int = 0, stop: int | None = None) -> tuple[int, int]:
    """Return the oldest and the newest version of the weights that generated these tokens."""
    versions = documents.tokens["versions"][start:stop]
    return int(versions[versions != NOT_GENERATED].min()), int(versions.max())
