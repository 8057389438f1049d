"""Answers that only look alike, answers that only look different, and the thinking of each family of models."""

import shutil

import pytest
from plain import prompt
from transformers import AutoTokenizer

from softcot_hf import SoftCoTForCausalLM, extract_answer, is_correct, tokenize_example
from softcot_hf.engine import Engine, Written


def math_verdicts(first, second):
    return [is_correct(rf"So $\boxed{{{a}}}$.", b, "math") for a, b in ((first, second), (second, first))]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (r"6.626\times10^{-34}", r"1.6\times10^{-19}"),
        (r"1.00001\times10^{-19}", "10^{-19}"),
        (r"\frac{1}{2^{99}}", r"\frac{1}{2^{98}}"),
        (r"\frac{1}{10000000}", "0.0000004"),
        ("e^{-50}", "e^{-60}"),
        ("10^{-20}x", "10^{-21}x"),
        ("x=10^{-20}", "x=10^{-30}"),
        ("(10^{-20},1)", "(10^{-21},1)"),
        (r"\begin{pmatrix}10^{-20}\\1\end{pmatrix}", r"\begin{pmatrix}10^{-21}\\1\end{pmatrix}"),
        (r"0.0000001\%", r"0.0000004\%"),
        ("2m", "2"),
        ("2ab", "2"),
        ("5h", "5t"),
        ("2R", "2r"),
        ("f'(x)", "f(x)"),
        (r"5\mathrm{i}", "5"),
        (r"5\text{ million}", "5"),
        (r"5\text{ or more}", "5"),
        (r"5\text{ cm}", r"5\text{ m}"),
        (r"2\text{ hours }30\text{ minutes}", r"2\text{ hours }15\text{ minutes}"),
        ("4:30", "2:15"),
        (r"4:30\text{ p.m.}", r"4:30\text{ a.m.}"),
        ("1:2:3", "1:3:2"),
        ("1/2/2020", "2/4/2020"),
        ("1 200", "201"),
        ("2 3", "5"),
        (r"\sin 30^\circ", r"\sin 30"),
    ],
)
def test_different_expressions_are_not_taken_for_equal(first, second):
    assert math_verdicts(first, second) == [False, False]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (r"16\times10^{-20}", r"1.6\times10^{-19}"),
        ("1.6e-19", r"1.6\times10^{-19}"),
        ("0.333333", r"\frac13"),
        ("1.414214", r"\sqrt2"),
        ("0.5x+0.1x", "0.6x"),
        (r"\sqrt{3+2\sqrt2}", r"1+\sqrt2"),
        (r"50\%", "0.5"),
        (r"5\text{ percent}", r"5\%"),
        (r"2.5\text{ million dollars}", "2,500,000"),
        (r"9\pi\text{ cm}^2", r"9\pi"),
        (r"5\text{ m}/\text{s}", "5"),
        (r"5\text{ cm}", r"5\text{ centimeters}"),
        ("12 square units", "12"),
        ("5cm", "5"),
        ("5 m", "5"),
        ("2m", "m+m"),
        ("04:30", "4:30"),
        ("2:4", "1:2"),
        ("3:10", r"\frac{3}{10}"),
        (r"10\,000", "10^4"),
        (r"\sin(30^\circ)", "0.5"),
    ],
)
def test_equal_expressions_are_equal(first, second):
    assert math_verdicts(first, second) == [True, True]


@pytest.mark.parametrize(
    ("reply", "gold", "right"),
    [
        ("SELECT name, price FROM goods WHERE price > 5", "SELECT name ,  price FROM goods WHERE price  >  5", True),
        ("SELECT count(*), a-b FROM t WHERE c!='x';", "SELECT count ( * ) , a - b FROM t WHERE c ! =  'x'", True),
        ("SELECT T1.a FROM t WHERE b IN (1,2)", "SELECT T1 . a FROM t WHERE b IN( 1 , 2 )", True),
        ("SELECT a FROM t WHERE b LIKE '% x%'", "SELECT a FROM t WHERE b LIKE '%x%'", False),
        ('SELECT a FROM t WHERE b = "x, y" AND c', 'SELECT a FROM t WHERE b = "x,y" AND c', False),
        ("SELECT a b FROM t", "SELECT ab FROM t", False),
        ("rm -r / tmp", "rm -r /tmp", False),
    ],
)
def test_spacing_counts_only_between_words_and_in_quoted_strings(reply, gold, right):
    assert is_correct(reply, gold, "text") == is_correct(f"```sql\n{gold}\n```", reply, "text") == right


@pytest.mark.parametrize(
    "statement",
    [
        "The answer (in digits) is",
        "The answer (rounded to 2 places) is",
        "The answer, in digits, is",
        "The answer in dollars is",
        "The answer to that is",
        "The answer must therefore be",
        "**Answer (in digits):**",
        "The answer is (in digits)",
        "The answer is, of course,",
        "The answer is equal to",
    ],
)
def test_an_aside_does_not_hide_a_statement(statement):
    assert extract_answer(f"{statement} 31, from 4 rows", "number") == "31"
    assert extract_answer(f"{statement} (B), and (C) is near", "choice") == "B"


def test_the_answer_to_a_step_is_no_statement():
    assert extract_answer("The answer to the first step is 5, which doubles to 10", "number") == "10"


@pytest.mark.parametrize(
    ("opening", "closing"),
    [("<|channel>thought\n", "<channel|>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>")],
)
@pytest.mark.parametrize("in_prompt", [False, True])
def test_thinking_is_kept_in_a_chain_and_not_scored(tiny, tmp_path, monkeypatch, opening, closing, in_prompt):
    folder = shutil.copytree(tiny("qwen2"), tmp_path / "backbone")
    own = AutoTokenizer.from_pretrained(folder)
    own.add_tokens([opening.removesuffix("thought\n"), closing], special_tokens=True)
    own.chat_template += f"{{% if add_generation_prompt %}}{{{{ {opening * in_prompt!r} }}}}{{% endif %}}"
    own.save_pretrained(folder)
    model = SoftCoTForCausalLM.from_models(folder, method="prompt-tuning")

    thought = opening * (not in_prompt) + "The answer is 7, or is it?"
    whole, cut = ([*own.encode(text), own.eos_token_id] for text in (f"{thought}{closing}There are 12.", thought))
    monkeypatch.setattr(Engine, "decode", lambda *_: enumerate([[Written(whole, False)], [Written(cut, False)]]))
    finished, unfinished = model.solve(["Why?", "How?"])
    assert (finished.answer, unfinished.answer, unfinished.chains[0].truncated) == ("12", None, True)
    sampled = tokenize_example(model.tokenizer, "Why?", None, finished.chains[0].text)
    assert sampled["input_ids"] == prompt(model, "Why?") + whole
    gold = model.tokenizer.decode([i for i in tokenize_example(model.tokenizer, "Why?", "7")["labels"] if i >= 0])
    assert gold == closing * in_prompt + "The answer is 7.<|im_end|>"
