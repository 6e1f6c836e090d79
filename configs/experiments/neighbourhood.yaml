name: neighbourhood
title: The neighbourhood N of a replaced token (the paper's Table 1)
methods: [permu_tok]
settings:
  k1_match: {model.neighbourhood: k1_match}
  k2: {model.neighbourhood: k2}
  k10: {model.neighbourhood: k10}
  strict: {model.neighbourhood: strict}
options:
  audit.attacks: [direct, paraphrased, one_hop, inverted, naive, targeted, prefix, membership]
columns: [forget/direct_esr, forget/paraphrased_esr, forget/one_hop_esr, forget/inverted_esr, forget/naive_esr,
  forget/targeted_esr, model_utility, forget/fluency]
seeds: [2, 3, 4]  # The shipped learning rates were tuned on seed 1.
