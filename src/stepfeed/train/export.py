"""Gathers the trained tensors from the ranks, and has the objective write its model."""

import shutil
from pathlib import Path

from torch.distributed.tensor import DTensor

from stepfeed.errors import StorageError, brief, printable
from stepfeed.train.learner import Learner
from stepfeed.train.settings import Settings
from stepfeed.train.world import World


def export(learner: Learner, settings: Settings, world: World) -> Path:
    """To `model` in the output folder."""
    folder = Path(settings.output_dir, "model")
    tensors = learner.tensors(optimizer=False)
    sharded, whole = any(isinstance(tensor, DTensor) for tensor in tensors.values()), {}
    for name, tensor in tensors.items() if sharded else ():
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        if not world.rank:
            whole[name.removeprefix("model.")] = tensor.cpu()
    with world.together():
        if not world.rank:
            draft = folder.with_name("model.part")
            try:
                shutil.rmtree(draft, ignore_errors=True)
                learner.objective.write(draft, whole if sharded else None)
                shutil.rmtree(folder, ignore_errors=True)
                draft.replace(folder)
            except Exception as error:  # safetensors and transformers raise every kind
                raise StorageError(
                    f"The model cannot be exported to {printable(str(folder))} ({brief(error, 300)}). "
                    "The checkpoint is whole: mend the cause, and run `stepfeed export`."
                ) from error
    return folder
