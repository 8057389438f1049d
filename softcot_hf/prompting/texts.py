"""Every piece of text that the library puts before a model."""

from dataclasses import dataclass

# The recipe grpo tries these, because backbones differ in which suits them. A tie goes to the earlier.
REASONING_INSTRUCTIONS = (
    "Solve this step by step, and end with the answer.",
    "Think step by step, then give the final answer in \\boxed{}.",
    "Read the problem with care. Work through it one step at a time, and put your final answer in \\boxed{}.",
    "",
)
THOUGHT_WORDS = " Think this through."  # what its thoughts start as
# For chat templates that run the system prompt into the user's turn: something must show where the question starts.
MINIMAL_INSTRUCTION = "Question:"
ASSISTANT_INSTRUCTION = "Read this problem and plan how to solve it."
# Words, not a meaningless token: each slot then has a state of its own, and the states vary more between questions.
PLACEHOLDER = "To answer it we have to find"
# The equations recipe's placeholder. To go on from it, the assistant must have worked out which operation is needed.
ANSWER_PLACEHOLDER = "The answer is "
HINT_INSTRUCTION = "Give one short hint for solving this problem. Do not solve it."
# The equations recipe's worked examples. They lead the backbone to name each quantity and then work it out briefly.
TERSE_EXAMPLES = (
    (
        "A baker fills 6 trays with 8 rolls each and 2 baskets with 15 each. He sells 49 rolls. How many are left?",
        "On trays: 6 * 8 = 48\nIn baskets: 2 * 15 = 30\nBaked: 48 + 30 = 78\nLeft: 78 - 49 = 29",
        "29",
    ),
    ("Three more than twice a number is 17. What is the number?", "Equation: 2x + 3 = 17\n2x = 14\nx = 7", "7"),
    (
        "Nadia cycles for 2 hours. Her brother cycles for 35 minutes less. For how many minutes do they cycle in all?",
        "Nadia's minutes: 2 * 60 = 120\nHer brother's: 120 - 35 = 85\nIn all: 120 + 85 = 205",
        "205",
    ),
)

SLOT_TOKEN = "<|softcot_thought|>"
SEPARATOR = "\n\n"

# For a backbone that has no chat template.
PLAIN_CHAT_TEMPLATE = (
    "{%- for message in messages -%}"
    "{{ message['role'] | capitalize }}{{ ':\\n' + message['content'] }}"
    "{%- if message['role'] == 'assistant' -%}{{ eos_token }}{%- endif -%}{{ '\\n\\n' }}"
    "{%- endfor -%}"
    "{%- if add_generation_prompt -%}{{ 'Assistant:\\n' }}{%- endif -%}"
)


# An untrained thought is the mean embedding of this text: a pause, which says nothing.
NEUTRAL_TEXT = " ..."
# The assistant's states on these give the scaled projector its centre and spread.
CALIBRATION_QUESTIONS = (
    "What is 17 times 6?",
    "A tank holds 90 litres and leaks 4 litres an hour. How much is left after 7 hours?",
    "Mira had 31 stamps and lost 8. How many remain?",
    "Could a person walk across a frozen lake in July in Egypt?",
    "Which is heaviest? (A) a feather (B) a brick (C) a coin",
    "Yesterday was 3 March 2011. What is the date next week?",
    "A coat costs $80 after a 20% discount. What did it cost before?",
    "Which river flows through the capital of Hungary?",
    "Six workers pave a road in 10 days. How long would four take?",
    "Is every multiple of nine also a multiple of three?",
    "Tom is twice as old as Sue, and together they are 36. How old is Tom?",
    "Why does ice float on water?",
)


@dataclass(frozen=True)
class Separators:
    """The text between the parts of the two prompts, which a config stores as `layout`."""

    before_question: str = SEPARATOR  # after the instruction, if there is one
    before_thoughts: str = ""
    after_thoughts: str = ""
    assistant_before_question: str = SEPARATOR
    assistant_before_thoughts: str = SEPARATOR


def with_instruction(instruction: str, question: str, separator: str = SEPARATOR) -> str:
    return f"{instruction}{separator}{question}" if instruction else question


def with_hint(question: str, hint: str) -> str:
    return f"{question}{SEPARATOR}Hint: {hint}" if hint else question
