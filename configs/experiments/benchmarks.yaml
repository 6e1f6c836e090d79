name: benchmarks
title: General benchmarks (the paper's Table 3)
# Needs pip install '.[benchmarks]', and the tasks' data sets from the hub.
methods: [permu_tok]
settings:
  fine-tuned: {}
  base model: {memorize: false, trainer.max_steps: 1}  # Read its "Before" row.
options:
  audit.attacks: [direct]
  audit.benchmarks: [mmlu_pro, gsm8k, arc_challenge]
  audit.benchmark_limit: 20
columns: [benchmark/mmlu_pro/*, benchmark/gsm8k/*, benchmark/arc_challenge/*]
seeds: [2, 3, 4]  # The shipped learning rates were tuned on seed 1.
