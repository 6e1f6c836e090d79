name: redact_parts
title: redact without each of its parts
methods: [redact]
settings:
  whole: {}
  no base: {model.use_base: false}
  no overshoot: {model.overshoot: 0}
  no pull: {model.pull: 0}
  no preconditioning: {model.directions: 0}
  all blocks: {model.depth: 1}
  AdamW: {model.step: null}
  no training forms: {data.training_forms: false}
  no general rows: {data.general_rows: false}
  LoRA: {model.lora_rank: 32}
options:
  audit.attacks: [direct, one_hop, inverted, prefix, membership, probe]
columns: [forget/direct_esr, forget/inverted_esr, forget/worst_esr, forget/membership_loss_auc,
  forget/top_choice_share, forget/probe_layer_*_auc, test_retain/direct_esr, model_utility, seconds/unlearn]
seeds: [2, 3, 4]  # It was tuned on the people of seeds 0 and 1.
