import json
import stat

import pytest

from tests.helpers import ROOT, build_row, write_rows
from unlearn.data.io.schema import Source
from unlearn.erasure.ledger import Ledger
from unlearn.erasure.search import find_people
from unlearn.errors import InputError

VERSION_1 = ROOT / "tests" / "fixtures" / "erasures_v1.json"  # Written by 8ba3d6b, for Tilly Hahn.
CUSTOMERS = Source(ROOT / "examples" / "customers.csv")


def write_ledger(directory, name="Ida Holm", value="Elmgatan 22"):
    directory.mkdir(exist_ok=True)
    source, ledger = Source(write_rows(directory / "rows.jsonl", [build_row(name, value)])), Ledger()
    ledger = ledger.add_people(find_people(source, [name]), source)
    ledger.write(directory / "erasures.json")
    return directory / "erasures.json", ledger


def test_file_confirms_no_guess_and_gives_no_length(tmp_path):
    path, ledger = write_ledger(tmp_path / "short")
    other_path, _ = write_ledger(tmp_path / "long", "Maximiliane Oberhuber", "Wilhelm-Leuschner-Strasse 1234")
    assert path.stat().st_size == other_path.stat().st_size
    assert not any(secret in path.read_text() for secret in (ledger.salt, *ledger.entries[0].rows, "rows.jsonl"))
    assert json.loads(path.read_text()).keys() == {"format_version", "export_id", "entries", "others_kept"}


def test_entries_survive_a_run_with_another_key(tmp_path, monkeypatch):
    path, _ = write_ledger(tmp_path)
    with monkeypatch.context() as patch:
        patch.setenv("UNLEARN_LEDGER_KEY", "b" * 32)
        ledger = Ledger.read(path)
        assert (len(ledger.entries), len(ledger.locked_entries)) == (0, 1)
        ledger.write(tmp_path / "erasures.json")
    assert Ledger.read(path).find_people([])[0].name == "Ida Holm"


def test_default_key_is_private_and_can_be_shared(tmp_path, monkeypatch):
    monkeypatch.delenv("UNLEARN_LEDGER_KEY")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    path, _ = write_ledger(tmp_path / "run")
    key_path = tmp_path / "config" / "unlearn" / "ledger.key"
    assert stat.S_IMODE(key_path.stat().st_mode) == 0o600
    assert len(Ledger.read(path).entries) == 1
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "colleague"))
    assert not Ledger.read(path).entries
    monkeypatch.setenv("UNLEARN_LEDGER_KEY", key_path.read_text())
    assert len(Ledger.read(path).entries) == 1
    monkeypatch.setenv("UNLEARN_LEDGER_KEY", "password")
    with pytest.raises(InputError, match="has 8 characters"):
        Ledger.read(path)


def test_version_1_migrates_without_the_rows(tmp_path):
    Ledger.read(VERSION_1).write(tmp_path / "erasures.json")
    old, new_text = json.loads(VERSION_1.read_text()), (tmp_path / "erasures.json").read_text()
    assert json.loads(new_text)["format_version"] == 2
    assert not any(secret in new_text for secret in (old["salt"], *old["entries"][0]["rows"]))
    migrated, [expected] = Ledger.read(tmp_path / "erasures.json"), find_people(CUSTOMERS, ["Tilly Hahn"])
    assert migrated.find_people([CUSTOMERS])[0].records == expected.records
    assert (migrated.compute_tag(expected.key), migrated.others_kept) == (old["entries"][0]["tag"], (0.9,))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format_version": 3}', "newer version"),
        ('{"format_version": 2, "entries": [7]}', "damaged"),
        ("{", "damaged"),
    ],
)
def test_unreadable_ledger_is_refused(tmp_path, text, cause):
    (tmp_path / "erasures.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        Ledger.read(tmp_path / "erasures.json")
