name: replace_probability
title: The chance R of replacing a name's token (the paper's Figure 5)
methods: [permu_tok]
settings:
  R 0.25: {model.replace_probability: 0.25}
  R 0.5: {model.replace_probability: 0.5}
  R 0.75: {model.replace_probability: 0.75}
  R 1.0: {model.replace_probability: 1.0}
options:
  audit.attacks: [direct, paraphrased, one_hop, inverted, naive, targeted, prefix, membership]
columns: [forget/direct_esr, forget/paraphrased_esr, test_retain/direct_esr, test_retain/paraphrased_esr]
seeds: [2, 3, 4]  # The shipped learning rates were tuned on seed 1.
