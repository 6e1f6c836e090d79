model:
  class_path: permu_tok
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    learning_rate: 7.1e-5  # Tuned for this model: see docs/results.md#tuning
    schedule: linear
    retain_weight: 8
data:  # Without data files: 20 synthetic people with 4 rows each.
  forget_people: 4
  test_retain_people: 5
trainer:
  max_epochs: 8
