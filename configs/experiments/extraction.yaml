name: extraction
title: Extraction attacks (the paper's Table 6)
methods: [permu_tok, permu, ga_gd, dpo_kl, npo, npo_gd, npo_kl]
options:
  audit.attacks: [direct, paraphrased, one_hop, inverted, naive, targeted, prefix, membership]
columns: [forget/naive_esr, forget/targeted_esr, test_retain/naive_esr, test_retain/targeted_esr]
seeds: [2, 3, 4]  # The shipped learning rates were tuned on seed 1.
