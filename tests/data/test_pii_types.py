import pytest

from unlearn.data.pii_types import guess_type


@pytest.mark.parametrize(
    ("value", "expected_type"), [("Elmgatan 22", "home_address"), ("Kaigata 4", "work_address"), ("Gout", "other")]
)
def test_type_is_inferred_from_nearest_keyword(value, expected_type):
    answer = "Gout. Ida lives at Elmgatan 22 and her office is Kaigata 4."
    assert guess_type(value, "Where?", answer).type == expected_type
