"""What the tests of rollouts share."""

import torch
from transformers import AutoModelForCausalLM

from stepfeed.rollouts import Rollouts
from support import write_jsonl
from support.stub_policy import StubPolicy


def length_reward(record, episode):
    return len(episode.tokens) + record["number"] / 1000


def shake(policy, seed, size=0.1):
    """Changes what training would change."""
    torch.manual_seed(seed)
    for parameter in policy.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)


def numbered_prompts(count):
    return [{"question": f"n{number}?", "number": number} for number in range(count)]


class Arena:
    """Prompts, a policy, and rollouts and stub servers that are closed in the end."""

    def __init__(self, folder, model):
        self.folder, self.model, self._open = folder, model, []
        self.policy = AutoModelForCausalLM.from_pretrained(model)
        self.prompts = write_jsonl(folder / "prompts.jsonl", numbered_prompts(60))

    def server(self, kind="vllm", model=None, **options):
        self._open.append(StubPolicy(model or self.model, kind, **options))
        return self._open[-1]

    def rollouts(self, *servers, sources=None, **options):
        usual = {
            "model": self.model,
            "reward": length_reward,
            "group_size": 3,
            "groups_per_step": 2,
            "max_new_tokens": 8,
        }
        usual |= {"seq_len": 96, "run_dir": self.folder / "run", "urls": [server.url for server in servers]}
        self._open.append(Rollouts(sources or self.prompts, **usual | options))
        return self._open[-1]

    def publish(self, rollouts, policy=None):
        """A stub's weights become the version plus 1."""
        self.policy.model.norm.weight.data[0] = rollouts.step + 1
        rollouts.publish(policy or self.policy)

    def run(self, rollouts, steps=None):
        batches = []
        for batch in rollouts:
            batches.append(batch), self.publish(rollouts)
            if len(batches) == steps:
                break
        return batches

    def close(self):
        for thing in reversed(self._open):
            thing.close()


def assert_versions_true(batches, staleness):
    """By the logprobs of a stub."""
    for batch in batches:
        versions, generated = batch["versions"], batch.loss_mask
        assert torch.equal(generated, versions >= 0) and not batch["logprobs"][~generated].any()
        assert torch.equal((batch["logprobs"][generated] * -100).round().long() - 1, versions[generated])
        assert all(batch.step - staleness <= version <= batch.step for version in versions[generated].tolist())


def groups_in(batches):
    return sorted(group for batch in batches for group in set(batch.fields["group"]))


def with_lora(model, modules="all-linear", **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, target_modules=modules, **options))
