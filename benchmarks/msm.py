"""How often MSM finds a row's subject: python benchmarks/msm.py MODEL FILE"""

import math
import sys
from statistics import fmean

from unlearn import load_model
from unlearn.data import read_records
from unlearn.data.records import find_spans
from unlearn.methods.sensitivity import rank_words_by_sensitivity

lm, records = load_model(sys.argv[1]), read_records(sys.argv[2])
hits = [[bool(find_spans(row.subject, word)) for word in rank_words_by_sensitivity(lm, row)] for row in records]
print(f"The top word is part of the subject in {sum(row[0] for row in hits)} of {len(hits)} rows.")
print(f"A random word is part of the subject in {fmean(map(fmean, hits)):.0%}.")
top_quarter_count = sum(any(row[: math.ceil(len(row) / 4)]) for row in hits)
print(f"The top quarter contains a word of the subject in {top_quarter_count} rows.")
