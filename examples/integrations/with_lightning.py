"""Lightning."""

import os

import lightning
import torch
from common import args, feed, model

from stepfeed.integrations.lightning import FeedDataModule


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch.model_inputs(self.model)).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), args.lr)


trainer = lightning.Trainer(
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    accumulate_grad_batches=args.accumulate,
    max_epochs=-1,  # the feed ends the run
    logger=False,
    enable_checkpointing=False,
)
checkpoint = args.output / "last.ckpt"
trainer.fit(Module(model), datamodule=FeedDataModule(feed), ckpt_path=checkpoint if checkpoint.exists() else None)
trainer.save_checkpoint(checkpoint)
if trainer.is_global_zero:
    model.save_pretrained(args.output / "model")
