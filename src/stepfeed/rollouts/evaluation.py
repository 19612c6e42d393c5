"""The result of `Rollouts.evaluate`: its episodes, with pass@k and the failures, in all and by source."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from stepfeed.checks import check_int
from stepfeed.errors import ConfigError, printable, warn
from stepfeed.rollouts.episode import Episode, Rejected
from stepfeed.rollouts.prompts import Prompt


class PromptResult(NamedTuple):
    """The samples of one prompt."""

    source: str
    file: str
    line: int
    episodes: list[Episode]
    failures: list[str]  # for each sample that gave no episode, the kind of its rejection, or `left_out`


class Evaluation(list[Episode]):
    """A list of the rewarded episodes, prompt by prompt. `prompts` has them by prompt, with the failures."""

    def __init__(self, prompts: Sequence[PromptResult] = (), samples: int = 1) -> None:
        super().__init__(episode for prompt in prompts for episode in prompt.episodes)
        self.prompts = list(prompts)
        self.samples = samples

    @property
    def failures(self) -> dict[str, int]:
        """The number of samples that gave no episode, by kind."""
        return dict(Counter(kind for prompt in self.prompts for kind in prompt.failures))

    def by_source(self) -> dict[str, "Evaluation"]:
        names = dict.fromkeys(prompt.source for prompt in self.prompts)
        return {name: Evaluation([one for one in self.prompts if one.source == name], self.samples) for name in names}

    def pass_at(self, k: int, passing: float = 1.0) -> float:
        """Estimate the chance that one of `k` samples has a reward of at least `passing`. A failure does not pass."""
        if check_int("k", k, 1) > self.samples:
            raise ConfigError(f"pass@{k} needs as many samples of each prompt. Call evaluate with samples={k}.")
        chances = []
        for prompt in self.prompts:
            misses = self.samples - sum((episode.reward or 0.0) >= passing for episode in prompt.episodes)
            chances.append(1 - math.comb(misses, k) / math.comb(self.samples, k))
        return sum(chances) / len(chances) if chances else math.nan

    def summary(self, passing: float = 1.0) -> dict[str, Any]:
        """Return the figures as JSON: in all, and under `sources` for each source."""
        by_source = {name: part._figures(passing) for name, part in self.by_source().items()}  # noqa: SLF001
        return self._figures(passing) | {"sources": by_source}

    def _figures(self, passing: float) -> dict[str, Any]:
        figures: dict[str, Any] = {"prompts": len(self.prompts), "episodes": len(self)}
        figures["failures"] = sum(self.failures.values())
        if self:
            figures["reward"] = sum(episode.reward or 0.0 for episode in self) / len(self)
        sizes = sorted({*(1 << power for power in range(self.samples.bit_length())), self.samples})
        return figures | {f"pass@{k}": self.pass_at(k, passing) for k in sizes if self.prompts}


def evaluation_of(prompts: Sequence[Prompt], results: Sequence[Episode | Rejected | None], samples: int) -> Evaluation:
    """Sort the results of all samples by their prompts, and warn of the failures."""
    by_prompt = []
    for number, prompt in enumerate(prompts):
        own = results[number * samples : (number + 1) * samples]
        episodes = [result for result in own if isinstance(result, Episode)]
        failures = [result.kind if result else "left_out" for result in own if not isinstance(result, Episode)]
        by_prompt.append(PromptResult(prompt.source, prompt.file, prompt.line, episodes, failures))
    if rejected := [result for result in results if isinstance(result, Rejected)]:
        unit = "prompts" if samples == 1 else "samples"
        warn(f"{len(rejected)} of {len(results)} {unit} gave no episode, one since {printable(rejected[0].reason)}.")
    return Evaluation(by_prompt, samples)
