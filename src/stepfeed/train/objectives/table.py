"""The table of built-in objectives. It imports none of them, so a recipe is checked before torch is loaded."""

from collections.abc import Collection
from typing import NamedTuple


class ObjectiveEntry(NamedTuple):
    """Where an objective's factory is, and what a recipe must give it."""

    factory: str  # as module:name
    needs: Collection[str]
    """Of "model" (train.model or train.config), "pairs" (data.preferences), "teacher" and "rollouts" (sections)."""


OBJECTIVES = {
    "lm": ObjectiveEntry("stepfeed.train.objectives.lm:LanguageModelling", {"model"}),
    "grpo": ObjectiveEntry("stepfeed.train.objectives.grpo:GrpoObjective", {"model", "rollouts"}),
    "dpo": ObjectiveEntry("stepfeed.train.objectives.dpo:DpoObjective", {"model", "pairs"}),
    "kto": ObjectiveEntry("stepfeed.train.objectives.kto:KtoObjective", {"model", "pairs"}),
    "reward": ObjectiveEntry("stepfeed.train.objectives.reward:RewardObjective", {"model", "pairs"}),
    "distill": ObjectiveEntry("stepfeed.train.objectives.distill:DistillObjective", {"model", "teacher"}),
    "dflash": ObjectiveEntry("stepfeed.train.objectives.dflash.objective:DflashObjective", {"teacher"}),
    "eagle3": ObjectiveEntry("stepfeed.train.objectives.eagle3.objective:Eagle3Objective", {"teacher"}),
}
