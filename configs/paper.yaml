# Overlay: the paper's recipe on all 225 people. Its learning rates suit models of 7B and up: add --model.pretrained.
model:
  init_args:
    learning_rate: 1.0e-5
    schedule: constant
    retain_weight: 1
    weight_decay: 0.01
    warmup_epochs: 1
data:
  people: 225
  rows_per_person: 10
  forget_people: 20
  test_retain_people: 25
  batch_size: 32
recipe:
  epochs: 5
  learning_rate: 2.0e-5
  warmup_epochs: 1
  batch_size: 128
  rewordings: 5
  general_rows: false
trainer:
  max_epochs: 8
