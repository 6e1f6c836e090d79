"""Fine-tune a model on a file of questions and answers, to have something to erase from."""

import argparse

import unlearn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("base")
parser.add_argument("corpus")
parser.add_argument("output")
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--learning_rate", type=float, default=4e-4)
options = parser.parse_args()

config = unlearn.FineTuningConfig(options.epochs, options.learning_rate, batch_size=6)
unlearn.fine_tune_model(options.base, options.corpus, config, options.output, trainer={"enable_progress_bar": True})
