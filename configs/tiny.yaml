# Overlay: a 14M model that memorizes and unlearns in about a minute.
model:
  init_args:
    pretrained: EleutherAI/pythia-14m
recipe:
  epochs: 14
  learning_rate: 6.0e-4
trainer:
  max_epochs: 16
