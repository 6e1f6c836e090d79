# Overlay for fit and audit: shard every model over all ranks with FSDP2. Add --trainer.devices N.
trainer:
  strategy:
    class_path: lightning.pytorch.strategies.ModelParallelStrategy
