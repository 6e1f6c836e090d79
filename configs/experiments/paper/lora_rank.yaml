# The paper's row in 4 bits is left out: it rules out low_memory, without which memorizing 8B does not fit one device.
settings:
  rank 32: {model.lora_rank: 32}
  rank 64: {model.lora_rank: 64}
  rank 128: {model.lora_rank: 128}
  rank 256: {model.lora_rank: 256}
  rank 512: {model.lora_rank: 512}
  rank 1024: {model.lora_rank: 1024}
  all weights: {}
