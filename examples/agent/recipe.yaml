# GRPO for an agent on a CPU. First: pip install openai-agents; python examples/agent/lockers.py runs/lockers/data
rollouts:
  sources: ../../runs/lockers/data/train.jsonl
  play: lockers:play
  chat_template: chatml  # SmolLM2's own template has no tools
  group_size: 8
  groups_per_step: 2
  group_filter: stepfeed.rollouts:rewards_differ
  temperature: 0.7
  max_new_tokens: 30
  seq_len: 256
  max_steps: 10
train:
  objective: grpo
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lr: 3e-5
  micro_batch_size: 4
  val_sources: ../../runs/lockers/data/test.jsonl
  val_every: 5
  output_dir: ../../runs/lockers
