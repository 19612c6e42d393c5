data:
  batch_size: 3
  max_steps: 4
  seq_len: 64
  sources:
  - path: text.jsonl
    weight:
      0: 1
      5: 1
  - path: chats.jsonl
    weight:
      0: 1
      5: 2
  - path: ids.jsonl.gz
    weight:
      0: 1
      5: 3
  tokenizer: model/tokenizer.json
train:
  device: cpu
  lr: 0.01
  model: model
  output_dir: run
  tensorboard: false
