"""A loop written with Accelerate."""

import torch
from accelerate import Accelerator
from common import args, feed, model

from stepfeed.integrations.accelerate import FeedLoader

accelerator = Accelerator(gradient_accumulation_steps=args.accumulate, cpu=not torch.cuda.is_available())
wrapped, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), args.lr))
loader = FeedLoader(accelerator, feed)

checkpoint = args.output / "checkpoint"
if checkpoint.exists():
    accelerator.load_state(checkpoint)

for batch in loader:
    with accelerator.accumulate(wrapped):
        accelerator.backward(wrapped(**batch.model_inputs(wrapped)).loss)
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        accelerator.print(f"step {batch.step}")

accelerator.save_state(checkpoint)
if accelerator.is_main_process:
    model.save_pretrained(args.output / "model")
accelerator.end_training()
