# Overlay, after paper.yaml: Qwen2.5-14B-Instruct on two H100s of 80 GB, with the paper's epochs.
model:
  init_args:
    pretrained: Qwen/Qwen2.5-14B-Instruct
    low_memory: true
    activation_checkpointing: true
    pack_tokens: 2048
recipe:
  epochs: 3
trainer:
  devices: 2
  strategy:
    class_path: lightning.pytorch.strategies.ModelParallelStrategy
