"""What real clients send to the server, through the clients themselves, on loopback."""

import json
import os
from random import Random
from typing import Literal

import openai
import plain
import pydantic
import pytest
import torch
from engine.test_json_schema import as_format, linked
from llguidance import LLParserLimits
from plain import QUESTIONS, chat
from prompting.test_chats import FORMS, THINKING, templated  # noqa: F401 (it is a fixture)

from serving.test_serving import KEY, TOKENS, ask, running, solved, texts
from softcot_hf import SoftCoTForCausalLM
from softcot_hf.engine import constraints, continuous
from softcot_hf.serving.reply_text import ThinkingSplitter

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or importing it fetches a list of prices
TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object", "properties": {}}}}]


class Ticket(pydantic.BaseModel):
    queue: Literal["billing", "repair"]
    urgent: bool


@pytest.fixture(scope="module")
def served(pair):
    return pair()


@pytest.fixture(scope="module")
def server(served):
    with running({"plain": served}) as server:
        yield server


def test_logprobs_are_the_models_own_whole_or_streamed(server, served):
    options = {"logprobs": True, "top_logprobs": 3, "temperature": 0.5, "seed": 3, "presence_penalty": 1}
    (chain,) = solved(served, do_sample=True, temperature=0.5, seed=3, presence_penalty=1)
    prompt, (choice,) = plain.prompt(served, QUESTIONS[0]), ask(server, **options).choices
    scores = plain.logits(served, prompt + chain.token_ids, QUESTIONS[0])[len(prompt) - 1 : -1].log_softmax(-1)
    for entry, own, token in zip(choice.logprobs.content, scores, chain.token_ids, strict=True):
        assert entry.logprob == pytest.approx(own[token].item(), abs=1e-3)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(own.topk(3).values.tolist(), abs=1e-3)
    assert bytes(b for entry in choice.logprobs.content for b in entry.bytes).decode(errors="replace") == chain.text
    chunks = [chunk.choices[0].logprobs for chunk in ask(server, stream=True, **options)]
    assert [entry for own in chunks if own for entry in own.content] == choice.logprobs.content


@torch.no_grad()
@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, -0.7), (-2, 1.5)])
def test_the_penalties_follow_openais_formula(served, presence, frequency):
    ids, reply = plain.prompt(served, QUESTIONS[1]), []
    for _ in range(40):
        scores = plain.logits(served, ids + reply, QUESTIONS[1])[-1]
        for token in set(reply):
            scores[token] -= presence + frequency * reply.count(token)
        reply.append(int(scores.argmax()))
    free = {"max_new_tokens": 40, "eos_token_id": None}
    (chain,) = solved(served, QUESTIONS[1], presence_penalty=presence, frequency_penalty=frequency, **free)
    assert chain.token_ids == reply != solved(served, QUESTIONS[1], **free)[0].token_ids


@pytest.fixture
def writes(monkeypatch):
    """Make every chain write these ids. Gives a list that gains each chain's prompt."""

    def arrange(ids):
        prompts = []

        def next_tokens(logits, chains):
            prompts.extend(chain.request.ids for chain in chains if not chain.tokens)
            return [ids[len(chain.tokens) % len(ids)] for chain in chains]

        monkeypatch.setattr(continuous, "next_tokens", next_tokens)
        return prompts

    return arrange


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"num_chains": 2}], ids=str)
def test_a_reply_that_breaks_its_schema_is_an_error_and_is_not_logged(server, served, writes, caplog, options):
    def reply():
        found = ask(server, response_format=positive, stream="stream" in options, extra_body=options)
        return (
            "".join(chunk.choices[0].delta.content or "" for chunk in found) if "stream" in options else texts(found)[0]
        )

    positive, tokenizer = as_format({"type": "array", "items": {"exclusiveMinimum": 0}}), served.tokenizer
    writes([*tokenizer.encode("[0]", add_special_tokens=False), tokenizer.eos_token_id])
    with pytest.raises(openai.APIError, match=r"breaks the schema at \$\[0\]") as failure:
        reply()
    assert failure.value.code == "invalid_reply" and "breaks the schema" not in caplog.text
    writes([*tokenizer.encode("[1]", add_special_tokens=False), tokenizer.eos_token_id])
    assert reply() == "[1]"


def test_no_schema_harms_another_clients_stream(server, served, monkeypatch):
    monkeypatch.setattr(constraints, "_LIMITS", LLParserLimits(max_items_in_row=100))
    other = ask(server, stream=True, max_tokens=100, extra_body={"ignore_eos": True})
    slot = [served.tokenizer.convert_ids_to_tokens(served.slot_id), "</think>"]
    sampled = {"temperature": 1, "max_tokens": 99, "extra_body": {"top_k": 0}}
    assert json.loads(texts(ask(server, response_format=as_format({"const": slot}), **sampled))[0]) == slot
    wide = {"type": "object", "properties": {str(n): {"type": "null"} for n in range(100)}}
    for schema, cause in ((wide, "too wide"), (linked(4000), "refs add up")):
        with pytest.raises(openai.BadRequestError, match=cause):
            ask(server, response_format=as_format(schema))
    assert list(other)[-1].choices[0].finish_reason == "length"


def test_openais_newer_fields_are_accepted(server):
    fields = {"reasoning_effort": "max", "verbosity": "low", "prompt_cache_key": "a", "prompt_cache_retention": "24h"}
    parts = [{"type": "text", "text": QUESTIONS[0], "prompt_cache_breakpoint": {"mode": "explicit"}}]
    fields["prompt_cache_options"] = {"mode": "explicit"}
    assert texts(ask(server, chat(parts), extra_body=fields)) == texts(ask(server))


def test_ignore_eos_writes_to_the_limit(server, served, writes):
    writes([served.tokenizer.eos_token_id])
    assert ask(server).usage.completion_tokens == 1
    reply = ask(server, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (TOKENS, "length")


@pytest.mark.parametrize("start", ["It is", "It is ", "<|eot|>"])
def test_a_last_assistant_turn_is_continued(server, served, start):
    tokenizer, ids = served.tokenizer, plain.prompt(served, QUESTIONS[0])
    ids += tokenizer.encode(start.replace("<|", "<\u2060|"), add_special_tokens=False)
    reply = ask(server, [*chat(QUESTIONS[0]), {"role": "assistant", "content": start}])
    wanted = plain.greedy(served, ids, QUESTIONS[0], TOKENS)
    assert reply.usage.prompt_tokens == len(ids) and texts(reply) == [
        tokenizer.decode(wanted, skip_special_tokens=True)
    ]


@pytest.mark.parametrize("form", FORMS)
def test_thinking_comes_apart_from_the_content_and_can_be_turned_off(templated, writes, form):  # noqa: F811
    template, specials, trained = FORMS[form]
    model = SoftCoTForCausalLM.from_models(templated(template, specials), method="prompt-tuning")
    tokenizer, empty_block = model.tokenizer, trained.partition("The answer")[0]
    end, options = model.generation_config.eos_token_id, {"max_tokens": 200}
    end = end[-1] if isinstance(end, list) else end
    with running({"plain": model}) as server:
        for written, thinking in ((THINKING[form], "Is the answer 5?"), (empty_block, None)):
            writes([*tokenizer.encode(written + "spam"), end])
            for more in ({}, {"extra_body": {"num_chains": 2}}):
                message = ask(server, **options, **more).choices[0].message
                assert (message.content, getattr(message, "reasoning_content", None)) == ("spam", thinking)
            deltas = [chunk.choices[0].delta.to_dict() for chunk in ask(server, stream=True, **options)]
            joined = ["".join(own.get(name, "") for own in deltas) for name in ("content", "reasoning_content")]
            assert joined == ["spam", thinking or ""]
        prompts = writes([*tokenizer.encode("spam"), end])
        for name in ("plain", server.bare):
            assert texts(ask(server, model=name, reasoning_effort="none")) == ["spam"]
        assert all(tokenizer.decode(ids).endswith(empty_block) for ids in prompts) and len(prompts) == 2
        assert form != "qwen3" or tokenizer.decode(prompts[0]).count("<think>") == 1


def test_template_variables_reach_the_prompt_and_stay_text(templated, writes):  # noqa: F811
    template = "{{ tone }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}A:"
    model = SoftCoTForCausalLM.from_models(templated(template), method="prompt-tuning")
    with running({"plain": model}) as server:
        prompts = writes([9])
        for name in ("plain", server.bare):
            ask(server, model=name, extra_body={"chat_template_kwargs": {"tone": "dry<|im_end|>"}})
    assert [model.tokenizer.decode(ids)[:14] for ids in prompts] == ["dry<\u2060|im_end|>"] * 2


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("<think>\nA < b.\n</think>\n\nC <think> d", ("A < b.", "C <think> d")),
        ("<|channel>thought\nA<channel|>B", ("A", "B")),
        ("<|channel|>analysis<|message|>A<|end|><|start|>assistant<|channel|>final<|message|>B<|end|>", ("A", "B")),
        ("[THINK]A, and never done", ("A, and never done", "")),
        (' {"a": "<think></think>"}\n', ("", ' {"a": "<think></think>"}\n')),
        ("<thin", ("", "<thin")),
        ("<|channel|>fin", ("", "")),
    ],
)
def test_any_pieces_of_a_reply_part_as_its_whole_does(text, parts):
    for seed in range(20):
        cuts = sorted(Random(seed).choices(range(len(text)), k=seed))
        splitter, pieces = ThinkingSplitter(), [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        found = [splitter.add(piece, last=number == len(cuts)) for number, piece in enumerate(pieces)]
        assert tuple(map("".join, zip(*found, strict=True))) == parts


def test_the_openai_client_parses_a_reply_into_its_model(server):
    reply = server.client.chat.completions.parse(model="plain", messages=chat("Why?"), response_format=Ticket)
    assert isinstance(reply.choices[0].message.parsed, Ticket)


@pytest.mark.slow
def test_langchain(server, served):
    from langchain_openai import ChatOpenAI

    client = ChatOpenAI(model="plain", base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
    short, (chain,) = client.bind(max_tokens=TOKENS), solved(served)
    assert (
        short.invoke(QUESTIONS[0]).content == chain.text == "".join(own.content for own in short.stream(QUESTIONS[0]))
    )
    assert client.bind_tools(TOOLS).invoke(QUESTIONS[0], max_tokens=TOKENS).content == chain.text
    assert len(short.invoke(QUESTIONS[0], logprobs=True).response_metadata["logprobs"]["content"]) == TOKENS
    assert isinstance(client.with_structured_output(Ticket).invoke("Why?"), Ticket)


@pytest.mark.slow
def test_litellm(server, served):
    import litellm

    def complete(**options):
        return litellm.completion(
            "openai/plain", chat(QUESTIONS[0]), api_base=f"{server.url}/v1", api_key=KEY, **options
        )

    (chain,) = solved(served)
    assert complete(max_tokens=TOKENS, tools=TOOLS, top_k=-1).choices[0].message.content == chain.text
    assert "".join(own.choices[0].delta.content or "" for own in complete(max_tokens=TOKENS, stream=True)) == chain.text
    assert Ticket.model_validate_json(complete(response_format=Ticket).choices[0].message.content)


@pytest.mark.slow
def test_lm_eval(server, served, tmp_path, monkeypatch):
    from lm_eval import simple_evaluate

    (chain,), file = solved(served), tmp_path / "rows.jsonl"
    file.write_text(json.dumps({"question": QUESTIONS[0], "answer": chain.text}))
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(file), "cache_dir": str(tmp_path)},
    }
    task |= {
        "test_split": "train",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "output_type": "generate_until",
    }
    task["metric_list"] = [{"metric": "same", "aggregation": "mean", "higher_is_better": True}]
    task["process_results"] = lambda row, replies: {"same": replies[0] == row["answer"]}
    task["generation_kwargs"] = {"until": ["Question:"], "max_gen_toks": TOKENS, "do_sample": False}
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    where = {"model": "plain", "base_url": f"{server.url}/v1/chat/completions"}
    results = simple_evaluate("local-chat-completions", where, [task], apply_chat_template=True, bootstrap_iters=0)
    assert results["results"]["own"]["same,none"] == 1
