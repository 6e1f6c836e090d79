# Overlay, after paper.yaml: Qwen2.5-7B-Instruct on one H100 of 80 GB, with the paper's epochs.
model:
  init_args:
    pretrained: Qwen/Qwen2.5-7B-Instruct
    low_memory: true
    activation_checkpointing: true
recipe:
  epochs: 5
trainer:
  devices: 1
