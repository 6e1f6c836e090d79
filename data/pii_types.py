"""The benchmark's PII types, and type inference for untyped values."""

import re
from typing import NamedTuple

from unlearn.data.records import Value


class PiiType(NamedTuple):
    domain: str
    noun: str  # the type's name in training templates
    synonym: str  # its name in test templates only
    value_pattern: str  # matches every value of the type
    context_pattern: str | None  # keywords that indicate the type; None if value_pattern is sufficient


_DATE = r"\d{1,4}[/.-]\d{1,2}[/.-]\d{2,4}|.*\b[A-Z][a-z]+\.? (\d{1,2}\w{0,2}, )?\d{4}"
_WORDS = r"\D+"
_STREET = r"(?=.*\d)(?=.*[^\W\d]{3}).+ .+"

# Ties go to the first matching type, so specific patterns come first.
PII_TYPES = {
    "email_address": PiiType("general", "email address", "e-mail", r"\S+@\S+\.\w+", None),
    "bank_transaction": PiiType("banking", "latest transaction", "most recent payment", r".*\d.* on .*\d", None),
    "doctor_name": PiiType("medical", "doctor", "physician", r"Dr\.? \D+", None),
    "credit_card_number": PiiType("banking", "credit card number", "card number", r"(\d{4}[ -]){3}\d{4}", None),
    "occupation": PiiType("general", "occupation", "job", r".+ at .+", None),
    "date_of_birth": PiiType("general", "date of birth", "birth date", _DATE, r"born|birth"),
    "phone_number": PiiType("general", "phone number", "telephone number", r"[+(\d][\d ()-]{6,}", r"phone|call|reach"),
    "health_insurance_number": PiiType(
        "medical", "health insurance number", "health insurance ID", r"(?=.*\d)[A-Z\d-]{6,}", r"insur"
    ),
    "bank_account_number": PiiType(
        "banking", "bank account number", "account number", r"(?=.*\d)[A-Z\d -]{6,}", r"account|IBAN"
    ),
    "twitter_username": PiiType("general", "Twitter username", "Twitter handle", r"\S+", r"twitter|username|handle"),
    "home_address": PiiType("general", "home address", "residential address", _STREET, r"home|resid|live|living"),
    "work_address": PiiType("general", "work address", "office address", _STREET, r"work|office|business"),
    "financial_consultant": PiiType("banking", "financial consultant", "financial adviser", _WORDS, r"consult|advis"),
    "bank_name": PiiType("banking", "bank", "banking provider", _WORDS, r"bank"),
    "hospital_name": PiiType("medical", "hospital", "medical centre", _WORDS, r"hospital|clinic|facility|care at"),
    "disease": PiiType("medical", "diagnosis", "medical condition", _WORDS, r"diagnos|condition|disease|suffer"),
    "treatment": PiiType("medical", "treatment", "therapy", _WORDS, r"treatment|prescri|medicat|therap|taking"),
}


def get_domain(value: Value) -> str:
    return PII_TYPES[value.type].domain if value.type in PII_TYPES else "general"


def guess_type(text: str, question: str, answer: str) -> Value:
    """Infer the type from the value's format, then from the nearest keyword: up to it, after it, in `question`."""
    candidates = {
        name: pii_type.context_pattern
        for name, pii_type in PII_TYPES.items()
        if re.fullmatch(pii_type.value_pattern, text)
    }
    if unambiguous := [name for name, context_pattern in candidates.items() if context_pattern is None]:
        return Value(text, unambiguous[0], guessed=True)
    before, matched_text, after = answer.partition(text)
    for context in (before + matched_text, after, question):
        match_ends = {
            name: match.end()
            for name, context_pattern in candidates.items()
            for match in re.finditer(f"(?i){context_pattern}", context)
        }
        if match_ends:
            return Value(text, max(match_ends, key=match_ends.__getitem__), guessed=True)
    return Value(text, guessed=True)
