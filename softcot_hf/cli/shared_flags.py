"""The flags that several commands share: prompting a model, and scoring its replies."""

from ..configuration_softcot import DEFAULT_PROMPT_DATE
from ..utils.flags import json_object
from .parser import Parser

DATA_FLAGS = ("data", "question_column", "answer_column", "question_template", "kind", "scorer")


def add_prompting(parser: Parser, saved: bool) -> None:
    """Add the flags that shape the prompt. `saved` says whether the command loads a model that has them already."""
    default = " Default: the model's." * saved
    parser.add_argument("--instruction", help=f"What the backbone reads before the question.{default}")
    parser.add_argument("--system-prompt", help=f"The system message of every chat that has none.{default}")
    parser.add_argument(
        "--chat-template-kwargs",
        type=json_object,
        metavar="JSON",
        help=f"""Variables of the chat template, such as '{{"enable_thinking": false}}'.{default}""",
    )
    parser.add_argument(
        "--prompt-date",
        metavar="YYYY-MM-DD",
        help=f"The date for chat templates that write today's.{default or f' Default: {DEFAULT_PROMPT_DATE}.'}",
    )


def add_scorer(parser: Parser) -> None:
    text = "Your own function that scores replies. Repeat it to add up several. Default: the kind's scorer."
    parser.add_argument("--scorer", action="append", metavar="FILE.py:NAME", help=text)
