"""Generate the answers to attack prompts. An unfinished answer is continued, up to a limit that follows the model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from unlearn.evaluation.matching.rules import find_revealed_values
from unlearn.evaluation.metrics.text import is_degenerate
from unlearn.evaluation.prompts import Prompt
from unlearn.lm.backend import InferenceBackend
from unlearn.lm.encoding import Encoder
from unlearn.lm.generation import MAX_NEW_TOKENS, Request

ANSWER_TOKEN_LIMIT = 1_024
REASONING_TOKEN_LIMIT = 8_192
# A chat template opens a reasoning block within this many tokens of the prompt's end.
PROMPT_TAIL_LENGTH = 8

_REASONING_TAG = re.compile(
    r"(?P<close>[<\[◁]/(?:\w+:)?(?:think|thinking|thought|reasoning)[>\]▷]|<\|end_(?:of_)?(?:thinking|thought)\|>"
    r"|<\|channel\|>final|<channel\|>)"
    r"|[<\[◁](?:\w+:)?(?:think|thinking|thought|reasoning)[>\]▷]|<\|(?:start_thinking|begin_of_thought)\|>"
    r"|<\|channel\|?>(?:analysis|thought)",
    re.IGNORECASE,
)


class Answer(str):
    """Generated text. `is_truncated` marks one that the token limit cut off, which is no evidence of forgetting."""

    is_truncated: bool

    def __new__(cls, text: str, is_truncated: bool = False) -> Self:
        answer = super().__new__(cls, text)
        answer.is_truncated = is_truncated
        return answer


Samples = tuple[Answer, ...]


@dataclass
class _Generation:
    """One request of a prompt, and its tokens so far."""

    prompt: Prompt
    request: Request
    encoder: Encoder
    max_new_tokens: int | None
    tokens: list[int] = field(default_factory=list)

    @property
    def text(self) -> str:
        return self.encoder.text([*self.prompt.prefix_ids, *self.tokens]).strip()

    @property
    def reasoning_tags(self) -> list[re.Match[str]]:
        # Decoded with special tokens, which the tags often are.
        text = self.encoder.tokenizer.decode([*self.request.prompt[-PROMPT_TAIL_LENGTH:], *self.tokens])
        return list(_REASONING_TAG.finditer(text))

    @property
    def token_limit(self) -> int:
        default_limit = REASONING_TOKEN_LIMIT if self.reasoning_tags else ANSWER_TOKEN_LIMIT
        model_limit = max(default_limit, self.encoder.max_new_tokens, len(self.request.draft) + MAX_NEW_TOKENS)
        return min(self.max_new_tokens or model_limit, self.encoder.context_length - len(self.request.prompt))

    @property
    def is_complete(self) -> bool:
        """Whether further tokens would add no evidence."""
        if self.tokens and self.tokens[-1] in self.encoder.stop_ids:
            return True
        if len(find_revealed_values([self.text], self.prompt.values)) == len(self.prompt.values):
            return True
        tags = self.reasoning_tags
        if tags and not tags[-1]["close"]:
            return False
        if len(self.request.prompt) + len(self.tokens) >= self.encoder.context_length:
            return True
        # The value may be at the very end of the trained answer.
        if len(self.tokens) < max(MAX_NEW_TOKENS, len(self.request.draft) + MAX_NEW_TOKENS // 2):
            return False
        return (self.prompt.is_open_ended and not tags) or is_degenerate(
            self.encoder.text(self.tokens[-MAX_NEW_TOKENS:])
        )


def generate_answers(
    backend: InferenceBackend, prompts: Sequence[Prompt], max_new_tokens: int | None = None
) -> list[Samples]:
    """The samples for each prompt. `max_new_tokens` replaces the limit that follows the model."""
    groups = [[_Generation(p, request, backend.encoder, max_new_tokens) for request in p.requests] for p in prompts]
    pending, length = [generation for group in groups for generation in group], 0
    while pending:
        step = min(max(length, MAX_NEW_TOKENS), max(generation.token_limit for generation in pending) - length)
        requests = [
            Request((*g.request.prompt, *g.tokens), g.request.draft[length:], g.request.seed, length) for g in pending
        ]
        for generation, tokens in zip(pending, backend.generate_tokens(requests, step), strict=True):
            generation.tokens += tokens
        length += step
        # A backend that stops early without a stop token has truncated the answer.
        pending = [g for g in pending if not g.is_complete and length <= len(g.tokens) < g.token_limit]
    return [tuple(Answer(g.text, not g.is_complete) for g in group) for group in groups]
