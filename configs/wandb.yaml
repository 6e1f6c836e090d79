# Overlay for fit and audit: log to Weights & Biases. Needs `wandb login`, or WANDB_MODE=offline.
trainer:
  logger:
    class_path: unlearn.tracking.PrivateWandbLogger
    init_args:
      project: unlearn
