# Teaches SmolVLM to describe shapes in a fixed form. The result is in runs/images/model.
#
#   python examples/images/shapes.py runs/images/data
#   stepfeed train examples/images/recipe.yaml
data:
  sources: ../../runs/images/data/train.jsonl
  processor:                        # it brings the tokenizer and the chat template
    name: HuggingFaceTB/SmolVLM-256M-Instruct
    do_image_splitting: false       # 64 tokens an image, not up to 1,088
  seq_len: 320
  batch_size: 1

train:
  model: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze: [vision_model]
  lr: 1e-4
  schedule: cosine
  warmup_steps: 2
  val_sources: ../../runs/images/data/test.jsonl
  output_dir: ../../runs/images
