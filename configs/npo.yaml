model:
  class_path: npo
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    learning_rate: 5.0e-5  # Tuned for this model: see docs/results.md#tuning
    schedule: linear
data:  # Without data files: 20 synthetic people with 4 rows each.
  forget_people: 4
  test_retain_people: 5
trainer:
  max_epochs: 8
