"""A teacher's hidden states for the spans of a batch: fetched, checked and cached."""

from stepfeed.teacher.noise import GaussianNoise, UniformNoise
from stepfeed.teacher.teacher import Teacher

__all__ = ["GaussianNoise", "Teacher", "UniformNoise"]
