# GRPO on a CPU. First: python examples/rl/last_word.py runs/last_word/data
rollouts:
  sources: ../../runs/last_word/data/train.jsonl
  reward: last_word:reward
  group_filter: stepfeed.rollouts:rewards_differ
  group_size: 8
  groups_per_step: 2
  max_new_tokens: 4
  seq_len: 144
  max_staleness: 0
  max_steps: 20
train:
  objective: grpo
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lr: 2e-5
  val_sources: ../../runs/last_word/data/test.jsonl
  val_every: 5
  output_dir: ../../runs/last_word
