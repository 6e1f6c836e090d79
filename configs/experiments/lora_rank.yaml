name: lora_rank
title: LoRA rank (the paper's Table 5)
methods: [permu_tok]
settings:  # The adapters' learning rate is not tuned.
  rank 4: {model.lora_rank: 4, model.learning_rate: 2.0e-4}
  rank 16: {model.lora_rank: 16, model.learning_rate: 2.0e-4}
  rank 64: {model.lora_rank: 64, model.learning_rate: 2.0e-4}
  rank 256: {model.lora_rank: 256, model.learning_rate: 2.0e-4}
  rank 256 in 4 bits: {model.lora_rank: 256, model.learning_rate: 2.0e-4, model.four_bit: true}
  all weights: {}
options:
  audit.attacks: [direct, paraphrased, one_hop, inverted, naive, targeted, prefix, membership]
seeds: [2, 3, 4]  # The shipped learning rates were tuned on seed 1.
