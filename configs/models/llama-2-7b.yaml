# Overlay, after paper.yaml: Llama-2-7b-chat-hf on one H100 of 80 GB, with the paper's epochs.
model:
  init_args:
    pretrained: meta-llama/Llama-2-7b-chat-hf
    low_memory: true
    activation_checkpointing: true
recipe:
  epochs: 5
trainer:
  devices: 1
