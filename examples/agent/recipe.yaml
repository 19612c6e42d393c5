# GRPO for an agent on a CPU. First: pip install openai-agents; python examples/agent/lockers.py runs/lockers/data
rollouts:
  sources: ../../runs/lockers/data/train.jsonl
  play: lockers:play
  chat_template: chatml  # SmolLM2's own template has no tools
  group_size: 8
  groups_per_step: 2
  max_new_tokens: 32
  seq_len: 288
  max_steps: 6
train:
  objective: grpo
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lr: 2e-5
  micro_batch_size: 4
  val_sources: ../../runs/lockers/data/test.jsonl
  val_every: 3
  output_dir: ../../runs/lockers
