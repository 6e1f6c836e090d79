name: methods
title: Methods (the paper's Table 2)
methods: [permu_tok, permu, ga, ga_gd, ga_kl, dpo, dpo_gd, dpo_kl, npo, npo_gd, npo_kl, whp, uld]
options:
  audit.attacks: [direct, paraphrased, one_hop, inverted, naive, targeted, prefix, membership]
seeds: [2, 3, 4]  # The shipped learning rates were tuned on seed 1.
