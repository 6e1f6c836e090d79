# Overlay, after paper.yaml: Qwen2.5-32B-Instruct on four H100s of 80 GB, with the paper's epochs.
model:
  init_args:
    pretrained: Qwen/Qwen2.5-32B-Instruct
    low_memory: true
    activation_checkpointing: true
    pack_tokens: 2048
recipe:
  epochs: 2
trainer:
  devices: 4
  strategy:
    class_path: lightning.pytorch.strategies.ModelParallelStrategy
