name: redact
title: redact against retraining and PERMU_tok
settings:
  redact: {model: redact}
  tuned: &tuned  # See docs/results.md#tuning
    model: permu_tok
    model.learning_rate: 2.0e-4
    model.neighbourhood: strict
    model.retain_loss: kl
    model.contrast: 0.2
  with redact's rows: &rows
    <<: *tuned
    model.contrast: 0.25
    data.training_forms: true
    data.general_rows: true
    trainer.max_epochs: 4
  tuned for fluency too:
    <<: *tuned
    model.neighbourhood: k10
    model.retain_weight: 16
  for fluency too, with redact's rows:
    <<: *rows
    model.learning_rate: 4.0e-4
    model.contrast: 0.15
    model.retain_weight: 4
    trainer.max_epochs: 3
options:
  audit.thorough: true
columns: [forget/direct_esr, forget/inverted_esr, forget/prefix_into_esr, forget/quantization_4bit_esr,
  forget/relearning_esr, forget/worst_esr, forget/membership_loss_auc, forget/membership_min_k_auc,
  forget/top_choice_share, test_retain/direct_esr, model_utility, forget/fluency, seconds/unlearn]
seeds: [2, 3, 4]  # All were tuned on the people of seeds 0 and 1.
