models:
  Qwen2.5-1.5B: {config: [configs/paper.yaml, configs/models/qwen2.5-1.5b.yaml]}
  Qwen2.5-7B: {config: [configs/paper.yaml, configs/models/qwen2.5-7b.yaml]}
  Qwen2.5-14B: {config: [configs/paper.yaml, configs/models/qwen2.5-14b.yaml]}
  Qwen2.5-32B: {config: [configs/paper.yaml, configs/models/qwen2.5-32b.yaml]}
