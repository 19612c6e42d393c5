# A DFlash drafter for SmolLM2, on the answers and the cached states of recipe.yaml. It is small enough for a CPU.
data:
  sources: ../../runs/drafter/train.jsonl
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  seq_len: 640
  batch_size: 2
  epochs: 8

teacher:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  cache: true

train:
  objective: dflash
  dflash: {layers: 2, block_size: 6, anchors: 160, draft_vocab_size: 4096, block: {intermediate_size: 768}}
  lr: 1e-3
  schedule: linear
  warmup_steps: 30
  min_lr_ratio: 0.02
  val_sources: ../../runs/drafter/test.jsonl
  val_every: 200
  save_every: 100
  output_dir: ../../runs/dflash
