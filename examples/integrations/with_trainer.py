"""transformers' Trainer."""

import torch
from common import args, feed, model
from transformers import TrainingArguments

from stepfeed.integrations.transformers import FeedTrainer

arguments = TrainingArguments(
    args.output,
    gradient_accumulation_steps=args.accumulate,
    optim="sgd",
    learning_rate=args.lr,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    logging_steps=1,
    use_cpu=not torch.cuda.is_available(),
)
trainer = FeedTrainer(model, arguments, feed=feed)
trainer.train(resume_from_checkpoint=any(args.output.glob("checkpoint-*")))
trainer.save_model(args.output / "model")
