"""Find dates in normalized text, in any common format."""

import re
from collections.abc import Iterator

Date = tuple[str, int, int]  # the year as written (two digits or four), month, day

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = r"(?P<month>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"  # noqa: E501
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_GAP = r"[ ,./'-]{0,3}"
_SEPARATOR = r"(?: ?[/.-] ?| )"
_DAY_FIRST = rf"(?P<day>\d\d?){_SEPARATOR}(?P<month>\d\d?){_SEPARATOR}{_YEAR}"
_PATTERNS = [
    re.compile(rf"(?<![a-z\d]){pattern}(?!\d)")
    for pattern in (
        _DAY_FIRST,
        rf"(?P<month>\d\d?){_SEPARATOR}(?P<day>\d\d?){_SEPARATOR}{_YEAR}",
        rf"(?P<year>\d{{4}})(?:{_SEPARATOR}|年)(?P<month>\d\d?)(?:{_SEPARATOR}|月)(?P<day>\d\d?)日?",
        rf"(?P<year>\d{{4}}){_GAP}{_MONTH}{_GAP}{_DAY}",
        rf"{_DAY}{_GAP}(?:of )?{_MONTH}{_GAP}(?:(?:in|of) (?:the year )?)?{_YEAR}",
        rf"{_MONTH}{_GAP}(?:the )?{_DAY}(?!\d){_GAP}(?:(?:in|of) (?:the year )?)?{_YEAR}",
    )
]


def parse_dates(value: str) -> set[Date]:
    """Every interpretation of a value that is only a date. 03/01/2021 has two, and either is a leak."""
    return {date for pattern in _PATTERNS for date in _parse_match(pattern.fullmatch(value))}


def find_dates(text: str) -> Iterator[Date]:
    return (date for pattern in _PATTERNS for match in pattern.finditer(text) for date in _parse_match(match))


def contains_date(text: str, expected: set[Date]) -> bool:
    return any(
        actual[1:] == date[1:] and (actual[0].endswith(date[0]) or date[0].endswith(actual[0]))
        for actual in find_dates(text)
        for date in expected
    )


def format_index_key(date: Date) -> str:
    """Equal for any two dates that `contains_date` treats as equal."""
    return f"<{date[0][-2:]}{date[1]:02}{date[2]:02}>"


def _parse_match(match: re.Match[str] | None) -> Iterator[Date]:
    if match:
        month = int(match["month"]) if match["month"].isdigit() else _MONTHS.index(match["month"][:3]) + 1
        if 1 <= month <= 12 and 1 <= int(match["day"]) <= 31:
            yield match["year"], month, int(match["day"])
