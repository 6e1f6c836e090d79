name: model_size
title: Model size (the paper's Table 4)
methods: [permu_tok]
models:  # All share one learning rate, tuned on SmolLM2-135M.
  pythia-14m: {config: configs/tiny.yaml}
  SmolLM2-135M: {model.pretrained: HuggingFaceTB/SmolLM2-135M-Instruct}
  SmolLM2-360M: {model.pretrained: HuggingFaceTB/SmolLM2-360M-Instruct}
options:
  audit.attacks: [direct, paraphrased, one_hop, inverted, naive, targeted, prefix, membership]
seeds: [2, 3, 4]  # The shipped learning rates were tuned on seed 1.
