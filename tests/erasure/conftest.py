import itertools

import pytest

from tests.helpers import write_rows
from unlearn.data.io.schema import Source


@pytest.fixture
def write_corpus(tmp_path):
    """Writes each string as plain text, each tuple as a question and its answer, and each list as a chat."""

    def build_corpus_row(parts):
        if isinstance(parts, list):
            roles = itertools.cycle(("user", "assistant"))
            return {"messages": [{"role": next(roles), "content": text} for text in parts]}
        return {"text": parts} if isinstance(parts, str) else {"question": parts[0], "answer": parts[1]}

    return lambda *rows, name="rows.jsonl": Source(write_rows(tmp_path / name, map(build_corpus_row, rows)))
