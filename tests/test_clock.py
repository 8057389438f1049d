"""The time left, on a clock that the tests move."""

from itertools import count

import pytest

from softcot_hf import ProjectorTrainingArguments, SoftCoTForCausalLM, train_projector
from softcot_hf.training.clock import Clock, Job


def test_jobs_are_priced_by_their_work_until_they_have_their_own_pace(capsys):
    now = [0]
    clock = Clock(now=lambda: now[0], jobs={"read": Job(100, 2), "steps": Job(500, 10)})
    with clock.part("read", 100) as one_done:
        for left in reversed(range(20, 60)):  # 40 were stored
            now[0] += 2
            one_done(left)
        assert clock.seconds_left() == 20 * 2 + 500 * 10
    assert capsys.readouterr().err == "About 1 h 24 min left in the whole run.\n"
    for _ in range(10):
        now[0] += 4
        clock.tick("steps")
    assert clock.seconds_left() == 490 * 4


def test_the_wait_for_a_first_answer_is_not_taken_for_every_answer():
    now = [0]
    clock = Clock(False, lambda: now[0], {"steps": Job(100, 10), "answers": Job(400, 1, enough=100)})
    for name, seconds in [("steps", 10)] * 100 + [("answers", 50)]:
        now[0] += seconds
        clock.tick(name)
    assert clock.seconds_left() == pytest.approx(399, rel=0.1)
    for _ in range(99):
        clock.tick("answers")
    assert clock.seconds_left() == 300 * 0.5

    clock = Clock(False, lambda: now[0], {"answers": Job(400, 1, enough=100), "steps": Job(100, 10)})
    now[0] += 50
    clock.tick("answers")  # the run's first job
    assert clock.seconds_left() == (399 + 100 * 10) * 0.5


@pytest.mark.parametrize("recipe", ["gold", "equations"])
def test_a_run_counts_down_to_nothing(tiny, data, tmp_path, monkeypatch, capsys, recipe):
    ticks, clocks = count(step=30), []

    def slow(show):
        clocks.append(Clock(show, lambda: next(ticks)))
        return clocks[0]

    monkeypatch.setattr("softcot_hf.training.run.Clock", slow)
    model = SoftCoTForCausalLM.from_models(tiny("llama"), tiny("qwen2"))
    args = ProjectorTrainingArguments(str(tmp_path / "out"), max_steps=8, disable_tqdm=False)
    train_projector(model, data, args, recipe=recipe, validation_rows=4, max_new_tokens=3)
    done = {name: job.timed for name, job in clocks[0].jobs.items()}
    read = 24 + (recipe == "equations")  # one general question
    assert done == {"assistant": read, "zero-shot": 4, "sampling": 0, "steps": 8, "validation": 20}
    assert clocks[0].seconds_left() == 0 and "min left in the whole run" in capsys.readouterr().err
