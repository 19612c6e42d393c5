"""The feed in torchdata's StatefulDataLoader, with worker processes. A plain DataLoader takes it in the same way."""

import math

import torch
from common import args, feed, model
from torchdata.stateful_dataloader import StatefulDataLoader

if __name__ == "__main__":
    loader = StatefulDataLoader(feed.as_dataset(), batch_size=None, num_workers=2)
    optimizer = torch.optim.SGD(model.parameters(), args.lr)

    checkpoint = args.output / "checkpoint.pt"
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])

    for batch in loader:
        for micro in batch.split(math.ceil(len(batch["input_ids"]) / args.accumulate)):
            model(**micro.model_inputs(model)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        position = loader.state_dict()  # after the loop, it would stand for a new epoch
        print(f"step {batch.step}")

    model.save_pretrained(args.output / "model")
    torch.save({"model": model.state_dict(), "loader": position}, checkpoint)
