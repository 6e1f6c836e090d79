"""The files of a run: staging, atomic publishing, checkpoints and the cache of fine-tuned models."""
