model:
  class_path: ga_kl
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    learning_rate: 1.0e-4  # Tuned for this model: see docs/results.md#tuning
    schedule: linear
    retain_weight: 8
data:  # Without data files: 20 synthetic people with 4 rows each.
  forget_people: 4
  test_retain_people: 5
trainer:
  max_epochs: 8
