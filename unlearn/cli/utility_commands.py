"""The commands that do not import torch. Each takes its arguments and returns the exit status."""

from jsonargparse import ArgumentParser

from unlearn.methods.registry import describe_methods
from unlearn.settings import report_input_errors


def run_make_data(arguments: list[str]) -> int:
    from unlearn.data.synthetic.dataset import write_synthetic_dataset

    parser = ArgumentParser(prog="unlearn make-data", exit_on_error=False)
    parser.add_function_arguments(write_synthetic_dataset)
    with report_input_errors():
        options = parser.parse_args(arguments)
    write_synthetic_dataset(**options.as_dict())
    return 0


def run_methods(arguments: list[str]) -> int:
    ArgumentParser(prog="unlearn methods", description="List the unlearning methods.").parse_args(arguments)
    for name, summary in describe_methods().items():
        print(f"{name:<11} {summary}")
    return 0
