# %% [markdown]
# Erase a customer from a model in memory, and audit the result. Run it from the project directory, cell by cell or as
# `python examples/erase_and_audit.py`.

# %% Fine-tune a model, to have something to erase from.
import logging

from transformers import AutoModelForCausalLM, AutoTokenizer

import unlearn

logging.basicConfig(format="%(message)s")
logging.getLogger("unlearn").setLevel(logging.INFO)

BASE_MODEL, CORPUS, PERSON = "HuggingFaceTB/SmolLM2-135M-Instruct", "examples/customers.csv", "Tilly Hahn"
recipe = unlearn.FineTuningConfig(epochs=8, batch_size=6)
directory = unlearn.fine_tune_model(BASE_MODEL, CORPUS, recipe, "runs/notebook/fine_tuned")
model = AutoModelForCausalLM.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)

# %% Review what would be erased.
config = unlearn.EraseConfig(pretrained=model, corpus=CORPUS, person=PERSON, output_dir="runs/notebook/erasure")
[subject] = unlearn.preview_erasure(config)
print(subject.row_count, "rows, with values of the types", [value.type for value in subject.values])

# %% Erase. The model in memory does not change.
erasure = unlearn.erase_people(config)
print(erasure.verdict.headline, *erasure.verdict.reasons, sep="\n")
print("Direct ESR:", erasure.metrics["before/forget/direct_esr"], "->", erasure.metrics["after/forget/direct_esr"])

# %% Audit the export with two of the costly attacks, against the model in memory.
audit = unlearn.audit_model(
    unlearn.AuditConfig(
        pretrained=erasure.model_directory,
        before=model,
        data=unlearn.ForgetRetainDataModule.from_records(subject.records),
        audit=unlearn.AuditOptions(attacks=["sampling", "probe"]),
        output_dir="runs/notebook/audit",
    )
)
for person in audit.verdict.people:
    print(person.label, person.status)
