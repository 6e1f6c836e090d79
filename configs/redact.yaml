model:
  class_path: redact
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    learning_rate: 6.0e-4  # Used only with AdamW: see docs/reference/methods.md#redact
    warmup_epochs: 0.5
data:  # Without data files: 20 synthetic people with 4 rows each.
  forget_people: 4
  test_retain_people: 5
  training_forms: true
  general_rows: true
trainer:
  max_epochs: 4
