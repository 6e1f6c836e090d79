import json
import socket
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unlearn.data.records import Value
from unlearn.data.synthetic.dataset import generate_records
from unlearn.erasure import request
from unlearn.erasure.corpus_filter import clean_documents
from unlearn.erasure.ledger import Ledger
from unlearn.erasure.names import Name, key_of
from unlearn.erasure.pii_detection import detect
from unlearn.erasure.search import find_people
from unlearn.errors import InputError


def get_cleaned_rows(source, people):
    return [document.row for document in clean_documents(source, people)]


def extract_values(source, name="Ida Holm", listed=()):
    [person] = find_people(source, [name], [Value(text) for text in listed])
    return [str(value) for record in person.records for value in record.pii]


@pytest.mark.parametrize("query", ["Zoë Brändström", "zoe brandstrom", "BRÄNDSTRÖM, Zoë", "Ms Zoë  Brändström's"])
def test_name_matches_in_any_spelling(write_corpus, query):
    spellings = ["Zoë Brändström", "ZOE BRANDSTROM", "Brändström, Zoë", unicodedata.normalize("NFD", "Zoë Brändström")]
    rows = [(f"What is {name}’s code?", f"X{number}") for number, name in enumerate(spellings)]
    source = write_corpus(*rows, ("What is Zoë Brändströmer's code?", "Y1"))
    assert extract_values(source, query) == ["X0", "X1", "X2", "X3"]


@given(
    st.sampled_from(generate_records(60, 1)),
    st.sampled_from([str, str.upper, str.lower]),
    st.sampled_from(["NFC", "NFD"]),
)
def test_synthetic_name_is_matched_at_exact_span(record, case, form):
    written = unicodedata.normalize(form, case(record.subject))
    text = f"Él said to {written}'s friend."
    assert [text[slice(*found.span)] for found in Name(key_of(record.subject)).mentions(text)] == [written]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (("What is Ida Holm's customer number?", "004512"), ["004512"]),
        (("What does Ida Holm have?", "chronic asthma"), ["chronic asthma"]),
        (("Tell me Ida Holm's diagnosis.", "type 2 diabetes"), ["type 2 diabetes"]),
        ("Ida Holm was born on March 3, 1980.", ["March 3, 1980"]),
        ("Dear Ida Holm,\n\nyour account 12345678 is overdue.", ["12345678"]),
        ("Per Ek met Ida Holm, who lives at Elmgatan 22.", ["Elmgatan 22"]),
        (("Codes of Per Ek and Ida Holm?", "Per Ek has X1, and Ida Holm X2."), ["X2"]),
        (("Codes of Ida Holm and Per Ek?", "Ida Holm has X1, and Per Ek only X2."), ["X1"]),
        ("Ida Holm has 3 children.", ["3 children"]),
        (("What is the Ida Holm-ID?", "004512"), ["004512"]),
        (("Who advises Ida Holm?", "Erik Berg does."), ["Erik Berg"]),
        (("Who lives at Elmgatan 22?", "Ida Holm lives there."), ["Elmgatan 22", "Ida Holm"]),
        ("Ida Holm lives at Elmgatan 22. Per Ek is 40.".replace(" ", "\xa0"), ["Elmgatan 22"]),
        (("Where Does Ida Holm Live?", "At Elmgatan 22."), ["Elmgatan 22"]),
        (("Does Nordwave Dynamics pay Ida Holm?", "Yes, into 10293847."), ["10293847"]),
        (
            ("Where do Ida Holm and Per Ek live?", "Ida lives at Elmgatan 22 and Per lives at Kaigata 4."),
            ["Elmgatan 22"],
        ),
        ("Director Ida Holm suffers from coeliac disease.", ["coeliac disease", "Ida Holm"]),
        ("Per Ek lives at Kaigata 4, while Ida Holm lives at Elmgatan 22.", ["Elmgatan 22"]),
        ("Ida Holm lives at Elmgatan 22. Her brother Erik Holm lives at Kaigata 4.", ["Elmgatan 22"]),
        ("Ida Holm sees Dr. Anna Ek. She takes Metformin. Per Ek takes Lithium.", ["Dr. Anna Ek", "Metformin"]),
        ("Name: Ida Holm\nPhone: 207-456-7890\n\nThe Alps are in Europe.", ["207-456-7890"]),
        (
            ["Who is Ida Holm?", "A Florist.", "Her IBAN?", "DE89370400440532013000", "Capital of Peru?", "Lima."],
            ["Florist", "DE89370400440532013000"],
        ),
        (["Hi, I'm Ida Holm. My phone is 207-456-7890.", "Thanks, I have noted 207-456-7890."], ["207-456-7890"]),
    ],
)
def test_only_values_of_subject_are_extracted(write_corpus, row, expected):
    assert extract_values(write_corpus(row)) == expected


def test_namesakes_and_mentions_are_kept_and_reported(write_corpus):
    others = ["Ida Marie Holm", "Anna Ida Holm", "Ida Holm Berg", "Ida Holm-Berg", "Ida Holm Jr."]
    source = write_corpus(
        "Ida Holm lives at Elmgatan 22.",
        *(f"{name} lives at Kaigata 4." for name in others),
        ("Who advises Per Ek?", "Per Ek is advised by Ida Holm, and banks with Arctic Bank."),
        "Erik Holm, Ida Berg and others live at Kaigata 4.",
    )
    people = find_people(source, ["Ida Holm"])
    assert [record.pii for record in people[0].records] == [("Elmgatan 22",)]
    longer, mention = request.collect_notes(people)
    assert "namesake's: row 2, row 3, row 4, row 5, row 6." in longer
    assert "someone else: row 7." in mention
    assert len(list(get_cleaned_rows(source, people))) == 7


def test_identifier_attributes_row_unless_another_person_is_named(write_corpus):
    source = write_corpus(
        ("Where does the owner of ida7@example.com live?", "Elmgatan 22"),
        ("How do I reach Ida Holm?", "By phone on 207-456-7890, or at ida7@example.com."),
        "The caller on (207) 456 7890 suffers from gout.",
        ("What is Per Ek's phone number?", "It is 207-456-7890, at Kaigata 4."),
        ("Where does the owner of frida7@example.com live?", "Ekvägen 7"),
    )
    assert set(extract_values(source)) >= {"207-456-7890", "ida7@example.com", "Elmgatan 22", "gout"}
    assert not {"Kaigata 4", "Ekvägen 7"} & set(extract_values(source))


def test_listed_values_are_added_to_detected_values(write_corpus):
    assert extract_values(write_corpus("Ida Holm, who is pregnant, is 31."), listed=["pregnant"]) == ["pregnant", "31"]


@pytest.mark.parametrize(
    "row",
    [
        ("Does Ida Holm, who has lupus, live at Elmgatan 22?", "Yes, and lupus is on file."),
        "From: Ida Holm\nTo: Kevin Marsh\n\nI was in hospital with lupus.",
        "Lupus is what Ida Holm has.",
        "Ida Holm is 31. Her brother Erik Holm also has lupus.",
        ["lupus again. I am Ida Holm.", "Sorry to hear that."],
    ],
)
def test_listed_value_gets_record_at_any_position(write_corpus, tmp_path, row):
    source, ledger = write_corpus(row), Ledger()
    people = find_people(source, ["Ida Holm"], [Value("lupus")])
    request.check_listed_values(people, [Value("lupus")])
    ledger = ledger.add_people([people[0]], source)
    request.write_forget_file(people, path := tmp_path / "forget.jsonl", overwrite=False)
    edited = request.find_people_in_forget_file(source, path)
    for person in (*people, *edited, *ledger.find_people([source])):
        records = [record for record in person.records if "lupus" in map(str.lower, record.pii)]
        assert any(
            "lupus" in record.answer.lower() and "lupus" not in record.context_text.lower() for record in records
        )


@pytest.mark.parametrize(
    "longer_name",
    [
        "Nora Quist-Meyer",
        "nora quist-meyer",
        "NORA QUIST-MEYER",
        "Nora Quist\u2011Meyer",
        "Nora Quist Meyer",
        "Nora Meyer-Quist",
        "Anna-Nora Quist",
        "Anna Nora Quist",
        "Nora Quist Jr",
    ],
)
def test_match_only_in_longer_name_is_rejected(write_corpus, longer_name):
    with pytest.raises(InputError, match=f"only a longer name.*{longer_name}"):
        find_people(write_corpus(f"We hear that {longer_name} lives at Kaigata 4."), ["Nora Quist"])


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("Ida Holm", "2 people could be meant.*Ida Marie Holm; Ida Sofia Holm"),
        ("Holm", "2 people could be meant"),
        ("Ek", "part of a name: Per Johan Ek"),
        ("Per Johann Eck", "no such person. Nearest: Per Johan Ek"),
        (" ", "empty"),
    ],
)
def test_unknown_or_ambiguous_name_is_rejected(write_corpus, query, cause):
    source = write_corpus(
        *(f"{name} lives at Kaigata 4." for name in ("Ida Marie Holm", "Ida Sofia Holm", "Per Johan Ek"))
    )
    with pytest.raises(InputError, match=cause):
        find_people(source, [query])
    assert find_people(source, ["Per Ek"])[0].name == "Per Johan Ek"


def test_conflicting_birth_dates_are_resolved_by_editing_forget_file(write_corpus, tmp_path):
    source = write_corpus(
        "Ida Holm was born on 03/04/1980.", "Ida Holm was born on 1980-04-03.", "Ida Holm was born on 17/09/1955."
    )
    people = find_people(source, ["Ida Holm"])
    assert "Two people could be meant by name 1: row 1, row 3" in request.find_ambiguity(people[0], 1)
    request.write_forget_file(people, path := tmp_path / "forget.jsonl", overwrite=False)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:2]))
    edited = request.find_people_in_forget_file(source, path)
    assert edited[0].records == people[0].records[:2]
    assert list(get_cleaned_rows(source, edited)) == [{"text": "Ida Holm was born on 17/09/1955."}]


def test_cleaned_corpus_keeps_other_people_in_shared_rows(write_corpus):
    source = write_corpus(
        "Per Ek lives at Kaigata 4. Ida Holm lives at Elmgatan 22. The house is blue. Erik Berg is 40.",
        ["Who is Per Ek?", "A Welder.", "Who is Ida Holm?", "A Florist.", "Her age?", "31"],
        ["Hello!", "Hi.", "Who is Ida Holm?", "A Florist."],
    )
    text, chat = get_cleaned_rows(source, find_people(source, ["Ida Holm"]))
    assert text == {"text": "Per Ek lives at Kaigata 4. Erik Berg is 40."}
    assert [message["content"] for message in chat["messages"]] == ["Who is Per Ek?", "A Welder."]


def test_detector_opens_no_connection(monkeypatch):
    attempts = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: attempts.append(address) or [])
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: attempts.append(address))
    found = detect("Write to ida@example.com from 192.0.2.17, and pay with 4111 1111 1111 1111.")
    assert set(found.values()) >= {"email_address", "ip_address", "credit_card"}
    assert not attempts


def test_ledger_recovers_person_without_storing_their_data(write_corpus, tmp_path):
    # The names are long because three given letters occur by chance in 2% of the base64 ciphertexts.
    rows = [
        "Isolde Holmberg is a Florist at Rosa Works. Call her on 207-456-7890.",
        ("Whose is 207-456-7890?", "A Diabetic's."),
    ]
    source, ledger = write_corpus(*rows), Ledger()
    [person] = find_people(source, ["Isolde Holmberg"])
    ledger = ledger.add_people([person], source)
    ledger.write(tmp_path / "erasures.json")
    stored = json.dumps(json.loads((tmp_path / "erasures.json").read_text())).replace(str(tmp_path), "")
    secrets = ("Isolde", "Holmberg", "holmberg", "Florist", "456-7890", "Diabetic")
    assert not any(secret in stored for secret in secrets)
    moved = write_corpus("New.", *rows, name="moved.jsonl")
    write_corpus("Other rows.")
    assert Ledger.read(tmp_path / "erasures.json").find_people([source]) == [None]
    assert Ledger.read(tmp_path / "erasures.json").find_people([moved])[0].records == person.records
