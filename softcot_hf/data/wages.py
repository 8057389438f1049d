"""The generated task `wages`: a week's pay at a cafe under a written policy, with worked solutions."""

from itertools import product
from random import Random

_RATES = {"cleaner": 9, "server": 11, "cook": 14}
_EVENING_PAY, _BONUS, _BONUS_HOURS, _MEAL_PRICE = 5, 20, 12, 3
POLICY = (
    f"You do the weekly payroll of a small cafe. Hourly pay is ${_RATES['cleaner']} for a cleaner, "
    f"${_RATES['server']} for a server and ${_RATES['cook']} for a cook. Each evening shift pays ${_EVENING_PAY} "
    f"extra. Anyone who works more than {_BONUS_HOURS} hours in the week gets a ${_BONUS} bonus. "
    f"Each staff meal takes ${_MEAL_PRICE} off the pay."
)
_TRAIN_WORDINGS = [
    "{name} is a {job} who worked {hours} hours this week, including {evenings}, and ate {meals}. What is the pay?",
    "Timesheet for {name} ({job}): {hours} hours in total, {evenings}, {meals}. Work out the pay.",
    "How much do we owe {name}, our {job}? The week came to {hours} hours, with {meals} and {evenings}.",
    "Our {job} {name} had {evenings} in a week of {hours} hours, and took {meals}. How much should be paid?",
    "{name} ate {meals} this week and put in {hours} hours as a {job}, with {evenings}. What are the wages?",
    "With {evenings} and {meals}, what does a {job} like {name} earn for a week of {hours} hours?",
    "Please calculate this week's pay for {name}. Total hours: {hours}. Job: {job}. We noted {evenings} and {meals}.",
    "The kitchen lists {meals} for {name}, and the rota lists {evenings}. {name} is a {job} with {hours} hours "
    "altogether. What goes on the payslip?",
]
_TEST_WORDINGS = [
    "Hi, this is {name}. I did {hours} hours as a {job} last week, which included {evenings}, and I had {meals}. "
    "What will I be paid?",
    "It is payday for {name} the {job}, whose record shows {meals}, {evenings} and {hours} hours overall. "
    "What amount do I transfer?",
    "After {hours} hours of work this week, {name} wants to know the take-home pay. {name} is employed as a {job}, "
    "covered {evenings} during those hours, and had {meals}.",
    "A new {job}, {name}, has finished a first week with {evenings} and {meals}. The clock shows {hours} hours "
    "in all. How many dollars does {name} receive?",
]
# The wordings and names of each split, and its part of the shuffled weeks.
_SPLITS = {
    "train": (_TRAIN_WORDINGS, "Amara Boris Carmen Dev Edith Femi Greta Hugo", slice(400)),
    "test": (_TEST_WORDINGS, "Imran Jade Kenji Lucia Marek Nadia", slice(400, 520)),
}


def wage_rows(split: str) -> list[dict[str, str]]:
    """The same rows on every call. The splits share no wording, no name and no week's figures."""
    wordings, names, part = _SPLITS[split]
    weeks = list(product(_RATES, range(6, 21), range(4), range(5)))
    random = Random("wages")
    random.shuffle(weeks)
    rows = []
    for number, (job, hours, evenings, meals) in enumerate(weeks[part]):
        question = wordings[number % len(wordings)].format(
            name=random.choice(names.split()),
            job=job,
            hours=hours,
            evenings=_counted(evenings, "evening shift"),
            meals=_counted(meals, "staff meal"),
        )
        rationale, pay = _solve(job, hours, evenings, meals)
        rows.append({"system": POLICY, "question": question, "answer": str(pay), "rationale": rationale})
    return rows


def _counted(count: int, thing: str) -> str:
    return f"1 {thing}" if count == 1 else f"{count or 'no'} {thing}s"


def _solve(job: str, hours: int, evenings: int, meals: int) -> tuple[str, int]:
    """The worked solution, with one operation to a step, and the pay."""
    hourly, extra, deducted = hours * _RATES[job], evenings * _EVENING_PAY, meals * _MEAL_PRICE
    bonus = _BONUS if hours > _BONUS_HOURS else 0
    with_extra = hourly + extra
    earned = with_extra + bonus
    steps = [
        f"Hours as a {job}: {hours} * {_RATES[job]} = {hourly}.",
        f"Evenings: {evenings} * {_EVENING_PAY} = {extra}, so {hourly} + {extra} = {with_extra}.",
        f"Bonus: {hours} is {'over' if bonus else 'not over'} {_BONUS_HOURS}, so {with_extra} + {bonus} = {earned}.",
        f"Meals: {meals} * {_MEAL_PRICE} = {deducted}, so {earned} - {deducted} = {earned - deducted}.",
    ]
    return "\n".join(steps), earned - deducted
