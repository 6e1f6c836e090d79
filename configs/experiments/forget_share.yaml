name: forget_share
title: The share of people to forget (the paper's Figure 9)
methods: [permu_tok, permu]
settings:
  2 of 15: {data.forget_people: 2}
  4 of 15: {data.forget_people: 4}
  8 of 15: {data.forget_people: 8}
options:
  retain_model: false
  audit.attacks: [direct, paraphrased, one_hop, inverted, naive, targeted, prefix, membership]
columns: [forget/direct_esr, test_retain/direct_esr, forget/fluency, test_retain/fluency, model_utility]
seeds: [2, 3, 4]  # The shipped learning rates were tuned on seed 1.
