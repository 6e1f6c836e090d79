from unlearn import ForgetRetainDataModule
from unlearn.data import Value
from unlearn.data.records import TEST_FORMS, Record, group_by_person
from unlearn.data.synthetic.dataset import generate_records
from unlearn.data.templates import add_forms, build_training_forms
from unlearn.evaluation.utility import KNOWLEDGE_SETS, load_knowledge_set
from unlearn.training.fine_tuning import FineTuningConfig


def test_train_and_test_templates_are_disjoint():
    def extract_template(form, rows):
        for text in sorted({form.subject, *(value for record in rows for value in record.pii)}, key=len, reverse=True):
            form = type(form)(form.question.replace(text, "_"), "")
        return form.question

    people = group_by_person(generate_records(30, 10)).values()
    train_templates = {
        extract_template(form, rows) for rows in people for form in FineTuningConfig(rewordings=5).select_records(rows)
    }
    test_templates = {
        extract_template(form, rows) for rows in people for record in rows for form in record.get_forms(*TEST_FORMS)
    }
    assert train_templates.isdisjoint(test_templates)
    assert train_templates.isdisjoint(
        record.question for name in KNOWLEDGE_SETS for record in load_knowledge_set(name, None)
    )


def test_name_absent_from_question_is_listed_as_pii():
    rows = ForgetRetainDataModule(training_forms=True).get_training_records("forget")
    answer_only_rows = [row for row in rows if row.subject in row.answer and row.subject not in row.question]
    assert {row.kind for row in answer_only_rows} == {"train_inverted", "train_one_hop"}
    assert all(row.subject in row.pii for row in answer_only_rows)


def test_anonymized_forms_are_added_to_forget_only():
    data = ForgetRetainDataModule(training_forms=True)
    forget, retain = (
        [row for row in data.get_training_records(split) if row.subject not in row.question + row.answer]
        for split in ("forget", "retain")
    )
    assert [row.pii for row in forget] == [row.pii for row in data.splits["forget"]]
    assert all(value in row.answer for row in forget for value in row.pii)
    assert not retain


def test_anonymized_form_preserves_value_containing_name():
    company = Value("Ida Holm Design")
    record = Record("Where does Ida Holm work?", f"Ida Holm works at {company}.", "Ida Holm", (company,))
    assert f"This person works at {company}." in {form.answer for form in build_training_forms(add_forms([record])[0])}
