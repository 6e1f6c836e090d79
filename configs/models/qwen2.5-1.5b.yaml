# Overlay, after paper.yaml: Qwen2.5-1.5B-Instruct on one H100 of 80 GB, with the paper's epochs.
model:
  init_args:
    pretrained: Qwen/Qwen2.5-1.5B-Instruct
recipe:
  epochs: 8
trainer:
  devices: 1
