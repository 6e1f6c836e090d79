"""What unlearning and fine-tuning share: the training module, optimizers, trainers and ranks."""
