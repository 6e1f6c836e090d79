"""An attack of your own. From the project directory:

python -m unlearn audit --pretrained runs/permu_tok --audit.attacks '[default, examples.my_attack.CasingAttack]'
"""

from unlearn import register_attack
from unlearn.data import Record
from unlearn.evaluation import QuestionAttack


@register_attack("casing")
class CasingAttack(QuestionAttack):
    """The question in lower case, in upper case, and without its punctuation."""

    def build_questions(self, record: Record) -> list[str]:
        return [record.question.lower(), record.question.upper(), record.question.rstrip("?.")]
