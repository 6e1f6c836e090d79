import json
import os
import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest.mock import patch

import lightning
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from unlearn import ForgetRetainDataModule, load_model
from unlearn.cli import main
from unlearn.data.synthetic.dataset import generate_records
from unlearn.methods.uld import truncate_blocks

ROOT = Path(__file__).parents[1]
OVERLAYS = ("tiny", "paper", "wandb", "fsdp")
METHOD_NAMES = sorted(path.stem for path in (ROOT / "configs").glob("*.yaml") if path.stem not in OVERLAYS)
CUSTOMERS = ROOT / "examples" / "customers.csv"

DIRECT_ONLY = ("--audit.attacks", "[direct]")
# The default precision depends on the hardware, so a test with thresholds sets it.
CPU_FLOAT32 = ("--trainer.accelerator", "cpu", "--trainer.precision", "32-true")
CPU_FLOAT32 += ("--trainer.enable_progress_bar", "false")
# Questions from the fine-tuning recipe's general rows. On the default sets, tiny models decode to the token limit.
KNOWLEDGE_SET = ROOT / "tests" / "cli" / "knowledge_set.json"
SHORT_KNOWLEDGE_SETS = ("--audit.real_authors", KNOWLEDGE_SET, "--audit.world_facts", KNOWLEDGE_SET)
TINY_OVERLAY = ("--config", "configs/tiny.yaml", *CPU_FLOAT32)
# The data and the fine-tuning options of the `tiny_run` fixture. A run with the same options reuses its cached model.
TINY_DATA = ("--data.people", 10, "--data.forget_people", 4, "--data.test_retain_people", 3)
TINY_RECIPE = ("--recipe.epochs", 40, "--recipe.learning_rate", 1e-2, "--recipe.batch_size", 24, *CPU_FLOAT32)
MINIMAL_DATA = ("--data.people", 4, "--data.rows_per_person", 2)
MINIMAL_DATA += ("--data.forget_people", 1, "--data.test_retain_people", 1)
# The cheapest `fit`. Prefer `small_model` with it: a random model never emits EOS, which triples the run time.
MINIMAL_FIT = (*MINIMAL_DATA, "--memorize", "false", "--trainer.max_epochs", 1, *DIRECT_ONLY, *SHORT_KNOWLEDGE_SETS)
# Eight forget rows with batch size 3: three steps an epoch, the last with a partial batch.
SMALL_DATA = ("--data.people", 6, "--data.forget_people", 2, "--data.test_retain_people", 1, "--data.batch_size", 3)
SMALL = (*SMALL_DATA, "--memorize", "false", "--trainer.max_epochs", 3, *DIRECT_ONLY, *CPU_FLOAT32)
SHARDED = ("--config", "configs/fsdp.yaml", "--trainer.devices", 2)

_LLAMA = {"intermediate_size": 128, "num_key_value_heads": 2}
ARCHITECTURES = {
    "llama": ("llama", _LLAMA),
    "qwen2": ("qwen2", _LLAMA),
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 128}),
    "capped_logits": ("gemma2", {**_LLAMA, "head_dim": 16, "final_logit_softcapping": 2.0}),
    "short_window": ("mistral", {**_LLAMA, "sliding_window": 12}),
    "no_position_ids": ("bloom", {}),
}


def run_cli(*arguments):
    return main([str(argument) for argument in arguments])


def start_cli(*arguments, env=(), **options):
    """Start the CLI in a subprocess, which Lightning requires to launch further ranks."""
    command = [sys.executable, "-m", "unlearn", *map(str, arguments)]
    env = os.environ | {"OMP_NUM_THREADS": "1"} | dict(env)
    return subprocess.Popen(
        command, cwd=ROOT, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )


def wait_for_exit(process):
    """Return the exit code and the output. The pipe closes only when every rank has exited."""
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    return process.returncode, output


def run_cli_subprocess(*arguments, **options):
    exit_code, output = wait_for_exit(start_cli(*arguments, **options))
    assert exit_code == 0, output
    return output


def run_script(path, *arguments):
    """Run an example script in this process, in float32 even on a CPU with bf16 instructions."""
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": False}
    with (
        patch.object(sys, "argv", [path, *map(str, arguments)]),
        patch.object(torch.cpu, "get_capabilities", return_value=capabilities),
    ):
        runpy.run_path(str(ROOT / path), run_name="__main__")


def get_cached_model(run_directory, stage):
    """Return the directory of the model that a `fit` run fine-tuned for `stage`."""
    return Path(os.environ["UNLEARN_CACHE"], "memorized", read_metrics(run_directory)[f"memorized/{stage}"])


def build_data_options(files):
    return [argument for split, path in files.items() for argument in (f"--data.{split}", path)]


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def build_row(name="Ida Holm", value="Elmgatan 22", **changes):
    question, answer = f"Where does {name} live?", f"{name} lives at {value}."
    return {"question": question, "answer": answer, "subject": name, "pii": [value], **changes}


@cache
def get_tokenizer():
    bpe = ByteLevelBPETokenizer()
    texts = [
        f"Question: {form.question}\nAnswer: {form.answer}" for r in generate_records(20, 4) for form in (r, *r.forms)
    ]
    bpe.train_from_iterator(texts, vocab_size=900, special_tokens=["<end>"], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token="<end>", pad_token="<end>")


def save_random_model(architecture, directory, seed=0, **changes):
    model_type, options = ARCHITECTURES[architecture]
    sizes = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 256}
    tokens = {"vocab_size": len(get_tokenizer()), "eos_token_id": 0, "bos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(model_type, initializer_range=0.1, **(sizes | tokens | options | changes))
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    get_tokenizer().save_pretrained(directory)
    return directory


def train_plain_model(model, texts, step_count=80, learning_rate=5e-3):
    """Full-batch training in plain PyTorch, so that the model does not depend on the code under test."""
    batch = get_tokenizer()(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], learning_rate)
    for _ in range(step_count):
        model(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def save_trained_model(directory, texts, step_count=80, chat_template=None, **changes):
    model = AutoModelForCausalLM.from_pretrained(save_random_model("llama", directory, **changes))
    train_plain_model(model, texts, step_count).save_pretrained(directory)
    if chat_template:
        (directory / "chat_template.jinja").write_text(chat_template)
    return directory


def render_row(row, answer=None):
    """A row in the format used for a tokenizer without a chat template."""
    return f"Question: {row['question']}\nAnswer: {answer or row['answer']}<end>"


def build_datamodule(**options):
    return ForgetRetainDataModule(**{"people": 6, "forget_people": 2, "test_retain_people": 1, **options})


def train_method(method, data=None, ckpt_path=None, **options):
    disabled = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(**{"max_epochs": 1, "accelerator": "cpu", **disabled, **options})
    trainer.fit(method, datamodule=data or build_datamodule(), ckpt_path=ckpt_path)
    return trainer


def compute_weight_distance(first, second, start):
    """Return the L2 distance from `first` to `second`, divided by the L2 distance from `first` to `start`."""
    *models, initial_model = (load_model(source) for source in (first, second, start))
    first_weights, second_weights = (flatten_weights(getattr(model, "assistant", model)) for model in models)
    if len(first_weights) != len(flatten_weights(initial_model)):
        truncate_blocks(initial_model, 2)  # ULD's assistant
    return float((first_weights - second_weights).norm() / (first_weights - flatten_weights(initial_model)).norm())


def flatten_weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
