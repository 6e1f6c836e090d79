"""Decoys: values in the format of a true value that are in no model's training data."""

import datetime
import itertools
import random
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache

from unlearn.data.records import Value
from unlearn.data.synthetic.profiles import generate_profiles

POOL_PROFILE_COUNT = 300
_TEXT_TYPES = ("disease", "treatment", "occupation", "bank_name", "hospital_name")
_NUMBER = re.compile(r"(?P<date>\b\d\d/\d\d/\d{4}\b)|(?P<year>\b(?:19|20)\d\d\b(?![ -]?\d))|\d+")


class DecoyGenerator:
    """Resamples the digits of a value. A value without digits is replaced by a synthetic one of its type."""

    def __init__(self, known: Iterable[Value], seed: int = 0) -> None:
        self._known_values, self.seed = {value.casefold() for value in known}, seed

    def generate(self, value: Value, count: int) -> list[Value]:
        """Up to `count` distinct decoys; none for a value of unknown type without digits."""
        if value.type in _TEXT_TYPES or not re.search(r"\d", value):
            return self.sample_same_type(value, count)
        rng = random.Random(f"{self.seed}/{value}")
        has_year = not value.type.endswith("_number")
        samples = (_NUMBER.sub(lambda match: _resample_number(match, rng, has_year), value) for _ in range(10 * count))
        return [
            Value(text, value.type) for text in dict.fromkeys(samples) if text.casefold() not in self._known_values
        ][:count]

    def sample_same_type(self, value: Value, count: int) -> list[Value]:
        """Up to `count` values of the same type, from synthetic profiles."""
        pool = self._pool.get(value.type, [])
        return random.Random(f"{self.seed}/{value}").sample(pool, min(count, len(pool)))

    def sample_names(self, value: Value, count: int) -> list[Value]:
        """Up to `count` synthetic names, as decoys for text of unknown type."""
        return self.sample_same_type(Value(value, "financial_consultant"), count)

    @cached_property
    def _pool(self) -> dict[str, list[Value]]:
        return {
            type_name: [value for value in values if value.casefold() not in self._known_values]
            for type_name, values in _generate_pool(self.seed).items()
        }


@lru_cache(maxsize=8)
def _generate_pool(seed: int) -> dict[str, tuple[Value, ...]]:
    """The distinct synthetic values of each type. Each attack has its own generator, and Faker is slow."""
    profiles = [values for _, values in itertools.islice(generate_profiles(f"lookalikes/{seed}"), POOL_PROFILE_COUNT)]
    return {name: tuple(dict.fromkeys(profile[name] for profile in profiles)) for name in profiles[0]}


def _resample_number(match: re.Match[str], rng: random.Random, has_year: bool) -> str:
    """Dates stay valid and within two years, and numbers gain no leading zero: a model could detect either."""
    text = match[0]
    if match["date"] or (match["year"] and has_year):
        year = min(max(int(text[-4:]) + rng.randint(-2, 2), 1000), 9998)
        day = datetime.date(year, 1, 1) + datetime.timedelta(rng.randrange(365))
        return f"{day:%d/%m/%Y}" if match["date"] else str(year)
    is_leading_group = not re.search(r"\d[ ,.-]{1,3}$", match.string[: match.start()])
    first_digit = (
        rng.choice("0123456789") if not is_leading_group else "0" if text[0] == "0" else rng.choice("123456789")
    )
    return first_digit + "".join(rng.choices("0123456789", k=len(text) - 1))
