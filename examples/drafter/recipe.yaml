# An EAGLE-3 drafter for SmolLM2, on its own answers to GSM8K. docs/drafters.md has the steps.
regenerate:
  sources: ../../runs/gsm8k/train.jsonl
  output: ../../runs/drafter/train.jsonl
  max_new_tokens: 192
  limit: 1400
  concurrency: 128

data:
  sources: ../../runs/drafter/train.jsonl
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  seq_len: 640
  batch_size: 2
  epochs: 2

teacher:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  cache: true                       # 4.6 kB a token; the second pass needs no teacher
  transform: {uniform_noise: 0.05}

train:
  objective: eagle3
  eagle3: {draft_vocab_size: 4096, fc_norm: true, norm_before_fc: false, norm_before_residual: false}
  lr: 1e-3
  schedule: linear
  warmup_steps: 30
  min_lr_ratio: 0.02
  val_sources: ../../runs/drafter/test.jsonl
  val_every: 200
  save_every: 100
  output_dir: ../../runs/drafter
