"""What the fork server imports and builds before it forks, so that each fork need not."""

import gc
import importlib
import pkgutil

import peft  # noqa: F401
import pydantic
import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama
import transformers.trainer  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import stepfeed.cli.main
import stepfeed.rollouts
import stepfeed.teacher.stage
import stepfeed.train

for module in pkgutil.walk_packages(stepfeed.train.__path__, "stepfeed.train."):
    importlib.import_module(module.name)
pydantic.TypeAdapter(int)  # typer loads pydantic's inner modules for every command
get_checkpoint_conversion_mapping("llama")  # compiles a thousand patterns

gc.freeze()  # or a fork's first collection would copy every page
