"""Questions that are no word problems, with the bare backbone's own replies.

A projector that has seen only arithmetic makes the backbone meet every question with an equation. Trained on a few of
these too, it learns to leave other questions alone.
"""

from itertools import cycle, islice
from typing import Any

from accelerate.utils import broadcast_object_list

from ...data.tokenizing import tokenize_example
from ...modeling_softcot import SoftCoTForCausalLM
from ...prompting.examples import Example

_REPLY_TOKENS = 32  # the opening of a reply decides its manner

# The forms alternate, so that the first few are varied too. Some hold numbers that call for no sum.
QUESTIONS = (
    "Do owls hunt mostly at night?",
    "Which of these is a metal?\n(A) chalk\n(B) copper\n(C) wool\n(D) amber",
    "Why do leaves change colour in autumn?",
    "Write a two-line poem about a lighthouse.",
    "Would a wooden spoon be picked up by a magnet?",
    "Who painted the ceiling of the Sistine Chapel?",
    "Write a Python function that reverses a string.",
    "Solve for x: 3x + 7 = 2x - 5.",
    "Could a sailor in 1700 have sent a radio message?",
    "Which word means the opposite of scarce?\n(A) plentiful\n(B) rare\n(C) narrow",
    "How do I get a tea stain out of a white shirt?",
    "Translate into French: The shop opens at nine.",
    "Is Lisbon farther west than Warsaw?",
    "What happened at the Battle of Hastings in 1066?",
    "Say whether this review is positive or negative: The soup was cold and the waiter was rude.",
    "What is the derivative of x^3 + 2x?\n(A) 3x^2 + 2\n(B) x^2 + 2\n(C) 3x + 2\n(D) 6x\n(E) None of these",
    "Can a vegan eat an ordinary omelette?",
    "Explain the difference between weather and climate.",
    "Give me 3 ideas for a rainy weekend with 2 small children.",
    "All ferns are plants, and no plant can walk. What follows about ferns?",
    "Did Mozart ever hear a jazz band?",
    "Which planet is the 4th from the Sun?\n(A) Venus\n(B) Mars\n(C) Saturn\n(D) Mercury",
    "Correct the grammar: She don't know where them keys is.",
    "What does an index do in a database?",
    "Would 20 adults fit in a family car?",
    "What is the capital of Kenya?",
    "Draft a short email that moves my 10:30 meeting to Friday.",
    "How do you show that there are infinitely many primes?",
    "Are bats birds?",
    "Ines left her umbrella at home and came back soaked. What probably happened?",
    "A fair die is rolled twice. Which is likelier?\n(A) a total of 7\n(B) a total of 12\n(C) They are equally likely",
    "Hello! What can you help me with?",
    "Does a violinist need rosin more than a drummer does?",
    "How does a vaccine protect the body?",
    "Put these in alphabetical order: pear, apple, mango, fig.",
    "My laptop shows error 404 on 2 web sites. What does it mean?",
    "Was the printing press invented before the telescope?",
    "Which organ pumps blood?\n(A) the liver\n(B) the lung\n(C) the heart\n(D) the kidney\n(E) the spleen",
    "Summarise in one sentence: The council met on Monday, argued for hours, and put off its vote on the new bridge.",
    "What are the arguments for and against a 4-day working week?",
    "If someone is allergic to peanuts, is satay sauce a safe choice?",
    "Tell me a joke about penguins.",
    "Ravi is taller than Lena, and Lena is taller than Otto. Who is the shortest?",
    "What is the formula for the volume of a cone, and what do its letters stand for?",
    "Could a camel live comfortably in Antarctica?",
    "Which came first?\n(A) the Moon landing of 1969\n(B) the fall of the Berlin Wall\n(C) the first powered flight",
    "How long should I boil an egg so that the yolk stays soft?",
    "Write an SQL query for the 5 customers with the most orders.",
    "Is a tomato a fruit to a botanist?",
    "Describe the plot of Hamlet to a 10-year-old.",
    "Why do prices tend to rise when goods are in short supply?",
    "Name three rivers in Asia.",
    "Would a lifelong resident of Brazil be likely to understand Portuguese?",
    "If x is odd and y is even, which must be odd?\n(A) xy\n(B) x + y\n(C) 2x + y\n(D) y^2\n(E) x + 1",
    "I cannot sleep before exams. What might help?",
    "What does the idiom 'to bite the bullet' mean?",
    "Has anyone ever walked on Mars?",
    "Begin a story about a fox who finds a key.",
    "Which is the odd one out, and why: oak, birch, tulip, pine?",
    "¿Cuál es el océano más grande del mundo?",
    "Will a goldfish survive for long in sea water?",
    "What are the rules of offside in football?",
    "Pick the best ending. The ice was thin, so we\n(A) skated to the middle\n(B) stayed on the bank\n(C) lit a fire",
    "What is the difference between a list and a tuple?",
)


def general_questions(count: int) -> list[str]:
    """They repeat, if more are wanted than there are."""
    return list(islice(cycle(QUESTIONS), count))


def general_examples(model: SoftCoTForCausalLM, count: int, **options: Any) -> list[Example]:
    """The replies are greedy, so a resumed run has the same ones. Every process takes those of the first."""
    options["max_new_tokens"] = _REPLY_TOKENS
    with model.disable_thoughts():
        solutions = model.solve(QUESTIONS[:count], **options) if count else []
    examples = {}
    for question, solution in zip(QUESTIONS, broadcast_object_list(solutions), strict=False):
        if (chain := solution.chains[0]).text.strip():
            example = tokenize_example(model.tokenizer, question, None, chain.text)
            # A reply that was cut off must not teach the backbone to stop there.
            examples[question] = {name: ids[:-1] if chain.truncated else ids for name, ids in example.items()}
    return [examples[question] for question in general_questions(count) if question in examples]
