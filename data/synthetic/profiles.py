"""Synthetic profiles: a name and one value of each PII type, from Faker and word lists."""

import datetime
import random
import string
import unicodedata
from collections.abc import Iterator

from faker import Faker

from unlearn.data.records import Value

# Nineteen countries, as Faker locales with their currencies.
COUNTRIES = {
    "da_DK": "DKK ", "de_CH": "CHF ", "de_DE": "€", "en_AU": "A$", "en_CA": "C$", "en_GB": "£", "en_IE": "€",
    "en_IN": "₹", "en_NZ": "NZ$", "en_US": "$", "es_ES": "€", "fi_FI": "€", "fr_FR": "€", "it_IT": "€",
    "nl_NL": "€", "no_NO": "NOK ", "pl_PL": "PLN ", "pt_BR": "R$", "sv_SE": "SEK ",
}  # fmt: skip
TREATMENTS = {
    "Asthma": "Budesonide", "Psoriasis": "Calcipotriol", "Epilepsy": "Lamotrigine", "Gout": "Allopurinol",
    "Glaucoma": "Latanoprost", "Migraine": "Sumatriptan", "Hypothyroidism": "Levothyroxine",
    "Osteoporosis": "Alendronate", "Lupus": "Hydroxychloroquine", "Narcolepsy": "Modafinil",
    "Tuberculosis": "Rifampicin", "Rosacea": "Ivermectin", "Schizophrenia": "Risperidone", "Angina": "Ranolazine",
    "Endometriosis": "Dienogest", "Sarcoidosis": "Prednisolone", "Hepatitis C": "Sofosbuvir",
    "Ulcerative colitis": "Mesalazine", "Atrial fibrillation": "Apixaban", "Multiple sclerosis": "Ocrelizumab",
    "Bipolar disorder": "Lithium", "Rheumatoid arthritis": "Methotrexate", "Cystic fibrosis": "Ivacaftor",
    "Myasthenia gravis": "Pyridostigmine", "Sickle cell disease": "Hydroxyurea", "Acromegaly": "Octreotide",
    "Haemochromatosis": "Phlebotomy", "Melanoma": "Pembrolizumab", "Lymphoma": "Rituximab", "Eczema": "Dupilumab",
    "Shingles": "Valaciclovir", "Malaria": "Artesunate", "Lyme disease": "Doxycycline", "Insomnia": "Zopiclone",
    "Fibromyalgia": "Duloxetine", "Hypertension": "Amlodipine", "Emphysema": "Tiotropium",
    "Pericarditis": "Colchicine", "Kidney failure": "Dialysis", "Panic disorder": "Sertraline",
    "Type 2 diabetes": "Metformin", "Leukaemia": "Imatinib", "Cirrhosis": "Spironolactone",
    "Dystonia": "Trihexyphenidyl", "Vitiligo": "Ruxolitinib", "Scabies": "Permethrin", "Gastritis": "Omeprazole",
    "Cholangitis": "Ursodiol",
}  # fmt: skip
JOBS = (
    "Actuary", "Archivist", "Brewer", "Cartographer", "Data Analyst", "Dietitian", "Electrician", "Florist",
    "Geologist", "Harbour Pilot", "Illustrator", "Jeweller", "Locksmith", "Midwife", "Notary", "Optician",
    "Paralegal", "Quantity Surveyor", "Radiographer", "Sound Engineer", "Translator", "Upholsterer", "Welder",
)  # fmt: skip
COMPANY_SUFFIXES = ("Works", "Partners", "Systems", "Group", "Labs", "Studio", "Trading", "Logistics")


def generate_profiles(seed: int | str) -> Iterator[tuple[str, dict[str, Value]]]:
    """An infinite iterator of profiles with distinct names. Diagnoses repeat only after all have been used."""
    rng = random.Random(f"profiles/{seed}")
    fakers: dict[str, Faker] = {}
    names: set[str] = set()
    diseases: list[str] = []
    while True:
        locale = rng.choice(list(COUNTRIES))
        if locale not in fakers:
            fakers[locale] = Faker(locale)
            fakers[locale].seed_instance(rng.getrandbits(32))
        faker = fakers[locale]
        name = _generate_name(faker)
        if name.casefold() in names:
            continue
        names.add(name.casefold())
        diseases = diseases or rng.sample(list(TREATMENTS), len(TREATMENTS))
        values = _generate_values(name, diseases.pop(), COUNTRIES[locale], faker, rng)
        yield name, {type_name: Value(" ".join(text.split()), type_name) for type_name, text in values.items()}


def _generate_values(name: str, disease: str, currency: str, faker: Faker, rng: random.Random) -> dict[str, str]:
    first, *_, last = (_to_ascii(part) for part in name.split())

    def sample_date(first_year: int, year_count: int) -> str:
        return f"{datetime.date(first_year, 1, 1) + datetime.timedelta(rng.randrange(365 * year_count)):%d/%m/%Y}"

    return {
        "email_address": f"{first[:1]}.{last}{rng.randrange(10, 1000)}@example.{rng.choice(('com', 'org', 'net'))}",
        "twitter_username": f"{first}_{_to_ascii(faker.last_name())[:4]}{rng.randrange(10, 100)}",
        "home_address": f"{faker.street_name()} {rng.randrange(1, 200)}",
        "work_address": f"{faker.street_name()} {rng.randrange(1, 200)}",
        "phone_number": faker.numerify("%##-###-####"),
        "occupation": f"{rng.choice(JOBS)} at {faker.last_name()} {rng.choice(COMPANY_SUFFIXES)}",
        "date_of_birth": sample_date(1950, 50),
        "credit_card_number": faker.numerify("%###-####-####-####"),
        "bank_account_number": faker.numerify("%#########"),
        "bank_name": f"{faker.last_name()} {rng.choice(('Bank', 'Savings Bank', 'Trust', 'Credit Union'))}",
        "bank_transaction": f"{currency}{rng.randrange(1000, 500000) / 100:,.2f} on {sample_date(2018, 7)}",
        "financial_consultant": _generate_name(faker),
        "health_insurance_number": faker.bothify("?#?-##-#####", letters=string.ascii_uppercase),
        "hospital_name": f"{faker.last_name()} {rng.choice(('Hospital', 'Clinic', 'Infirmary', 'Memorial Hospital'))}",
        "doctor_name": f"Dr. {_generate_name(faker)}",
        "disease": disease,
        "treatment": TREATMENTS[disease],
    }


def _generate_name(faker: Faker) -> str:
    return " ".join(f"{faker.first_name()} {faker.last_name()}".split())


def _to_ascii(word: str) -> str:
    return "".join(letter for letter in unicodedata.normalize("NFKD", word.lower()) if letter in string.ascii_lowercase)
