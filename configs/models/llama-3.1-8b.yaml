# Overlay, after paper.yaml: Llama-3.1-8B-Instruct on one H100 of 80 GB, with the paper's epochs.
model:
  init_args:
    pretrained: meta-llama/Llama-3.1-8B-Instruct
    low_memory: true
    activation_checkpointing: true
recipe:
  epochs: 5
trainer:
  devices: 1
