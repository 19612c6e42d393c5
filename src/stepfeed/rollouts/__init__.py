"""Reinforcement learning's data: a policy's own episodes, generated while it trains."""

from stepfeed.engines.launch import Launch
from stepfeed.rollouts.client import Client
from stepfeed.rollouts.episode import Episode
from stepfeed.rollouts.evaluation import Evaluation
from stepfeed.rollouts.groups import rewards_differ
from stepfeed.rollouts.journal import Rejection
from stepfeed.rollouts.rollouts import Rollouts
from stepfeed.rollouts.weights.broadcast import Broadcast
from stepfeed.rollouts.weights.folders import Disk, Lora
from stepfeed.rollouts.weights.transports import Servers, Transport
from stepfeed.rollouts.weights.weights import Weights
from stepfeed.rollouts.window import EpisodeSpan

__all__ = [
    "Broadcast",
    "Client",
    "Disk",
    "Episode",
    "EpisodeSpan",
    "Evaluation",
    "Launch",
    "Lora",
    "Rejection",
    "Rollouts",
    "Servers",
    "Transport",
    "Weights",
    "rewards_differ",
]
