# Fine-tunes SmolLM2 on chats, with loss on the answers alone. The result is in runs/finetune/model.
#
#   stepfeed train examples/finetune.yaml                            all weights
#   stepfeed train examples/finetune.yaml --set train.lora=true      LoRA, merged on export
#   stepfeed train examples/finetune.yaml --set data.sources=$PWD/my_chats.jsonl
data:
  sources: chats.jsonl
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  seq_len: 256
  batch_size: 1
  epochs: 3

train:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  lr: 1e-4
  schedule: cosine
  warmup_steps: 2
  micro_batch_size: 1
  output_dir: ../runs/finetune
