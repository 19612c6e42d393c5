"""What the fork server imports before it forks."""

import gc

import peft  # noqa: F401
import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama
import transformers.trainer  # noqa: F401

import stepfeed.cli.main
import stepfeed.rollouts
import stepfeed.train.run  # noqa: F401

gc.freeze()  # or a fork's first collection would copy every page
