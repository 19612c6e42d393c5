# GRPO on GSM8K, for a machine with two GPUs: one trains, and one serves. Put its train.jsonl and test.jsonl in
# runs/gsm8k/data. To try it without a server: --set rollouts.launch=null
rollouts:
  sources: ../../runs/gsm8k/data/train.jsonl
  reward: gsm8k:reward
  group_filter: stepfeed.rollouts:rewards_differ
  group_size: 8
  groups_per_step: 32
  max_new_tokens: 512
  seq_len: 1024
  max_staleness: 2
  max_steps: 200
  launch: vllm:d1
train:
  objective: grpo
  model: Qwen/Qwen2.5-1.5B-Instruct
  lr: 2e-6
  micro_batch_size: 4
  val_sources: ../../runs/gsm8k/data/test.jsonl
  val_every: 20
  save_every: 20
  output_dir: ../../runs/gsm8k
