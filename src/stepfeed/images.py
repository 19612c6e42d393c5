"""Processors: what turns an image into placeholder tokens and pixels. docs/images.md describes them."""

from stepfeed.encode.images.patcher import MultiScalePatcher
from stepfeed.encode.images.pretrained import TransformersProcessor
from stepfeed.encode.images.processor import Processor

__all__ = ["MultiScalePatcher", "Processor", "TransformersProcessor"]
