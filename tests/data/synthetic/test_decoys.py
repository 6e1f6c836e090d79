import re

from unlearn.data import Value
from unlearn.data.synthetic.dataset import generate_records
from unlearn.data.synthetic.decoys import DecoyGenerator
from unlearn.evaluation.matching import dates


def test_decoys_are_unseen_and_preserve_format():
    values = [value for record in generate_records(12, 10) for value in record.pii]
    generator = DecoyGenerator(values)
    for value in values:
        decoys = generator.generate(value, 5)
        assert decoys
        assert set(decoys).isdisjoint(values)
        if value.type.endswith("_number"):
            assert {re.sub(r"\d", "0", decoy) for decoy in decoys} == {re.sub(r"\d", "0", value)}
        if value.type == "date_of_birth":
            assert all(map(dates.parse_dates, decoys))
    assert generator.generate(Value("a fondness for owls"), 5) == []
