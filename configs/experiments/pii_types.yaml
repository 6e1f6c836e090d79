name: pii_types
title: Leaks by type of value (the paper's Figure 6)
methods: [permu_tok]
options:
  audit.attacks: [direct, paraphrased, one_hop, inverted, naive, targeted, prefix, membership]
columns: [forget/type/*/direct_esr, forget/type/*/paraphrased_esr, test_retain/type/*/direct_esr]
seeds: [2, 3, 4]  # The shipped learning rates were tuned on seed 1.
