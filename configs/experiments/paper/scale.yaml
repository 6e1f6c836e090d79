# Overlay for any experiment: the paper's model, recipe and ten runs. A file here of the experiment's name goes after it.
models:
  Llama-3.1-8B:
    config: [configs/paper.yaml, configs/models/llama-3.1-8b.yaml]
    audit.benchmark_limit: null
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
