# A small Llama on Python's standard library. `make demo` writes the data and runs this.
data:
  sources: ../../runs/demo/data/stdlib.jsonl
  tokenizer: ../../runs/demo/data/tokenizer.json
  eos_token: <eos>
  seq_len: 128
  batch_size: 16
  max_steps: 300
  val_fraction: 0.03

train:
  config:
    model_type: llama
    hidden_size: 128
    intermediate_size: 384
    num_hidden_layers: 3
    num_attention_heads: 4
  lr: 3e-3
  schedule: cosine
  warmup_steps: 20
  val_every: 50
  val_steps: 5
  output_dir: ../../runs/demo
