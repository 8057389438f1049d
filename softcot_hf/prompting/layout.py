"""The prompt's layout. Training, decoding and the baselines all get their prompts from it.

    [system prompt] [worked examples] [earlier turns] [user's header, instruction] question [slots] [reply's header]
    '-- opening --' '-- examples ---'                 '-- lead ------------------'

Those three runs of tokens are the frame.

The layout is a chat template, which wraps the backbone's own, so it goes wherever the tokenizer does. A model is given
ids alone, so `PromptLayout` also finds each part again in the ids that the template wrote.
"""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from torch import Tensor
from transformers import AddedToken, PreTrainedTokenizerBase

from ..configuration_softcot import MAX_THOUGHTS, SoftCoTConfig
from ..utils.limits import check_text
from .examples import Turns, check_examples, prompt_text, unpadded
from .template import (
    WORD_JOINER,
    chat_text,
    decode,
    encode,
    escape,
    fixed_date,
    special_tokens,
    template_of,
    variable_defaults,
)
from .texts import MINIMAL_INSTRUCTION, SLOT_TOKEN, Separators

# The fields of the config that decide a prompt.
PROMPT_SETTINGS = (
    *("instruction", "examples", "system_prompt", "chat_template_kwargs", "prompt_date"),
    *("num_thoughts", "thought_position", "layout"),
)
_QUESTION, _EARLIER_QUESTION, _EARLIER_REPLY = "SOFTCOTQUESTION", "SOFTCOTEARLIER", "SOFTCOTREPLY"
_SYSTEM_PROMPT = "SOFTCOTSYSTEM"
# What can come before the last user turn.
_CHAT_OPENINGS: tuple[Turns, ...] = (
    [],
    [{"role": "system", "content": _SYSTEM_PROMPT}],
    [{"role": "user", "content": "2"}, {"role": "assistant", "content": "3"}],
)

END_OF_PRELUDE = "{#- The backbone's own template follows. -#}\n"
_POSTLUDE = "{# The slots open the reply. #}{% if add_generation_prompt %}{{ softcot_state.slots }}{% endif %}"
# llama.cpp's Jinja has no `dict()`, so a message is copied key by key. One that has fewer keys repeats them.
_MOST_KEYS = 12
_SAME_KEYS = ", ".join(f"keys[{n} % count]: message[keys[{n} % count]]" for n in range(_MOST_KEYS))
# Lays out `messages`, then hands over to the backbone's template. A message that needs no change is passed on as it is.
_PRELUDE = """\
{%- set softcot_count = softcot.num_thoughts if num_thoughts | default(none) is none else num_thoughts -%}
{%- if softcot_count is not integer or softcot_count < 0 or softcot_count > softcot.most_thoughts -%}
  {{- raise_exception('num_thoughts must be a whole number from 0 to ' ~ softcot.most_thoughts ~ '.') -}}
{%- endif -%}
{%- set softcot_words = softcot_instruction | default(softcot.instruction) or softcot.least_instruction -%}
{%- set softcot_state = namespace(chat=messages[:1], last=-1, asked=[], messages=[], text='', slots='') -%}
{%- if messages[0]['role'] in ('system', 'developer') -%}
  {%- set messages = messages[1:] -%}
{%- else -%}
  {%- set softcot_state.chat = [{'role': 'system', 'content': softcot.system}] if softcot.system else [] -%}
{%- endif -%}
{%- for example in softcot_examples | default(softcot.examples) -%}
  {%- set softcot_state.chat = softcot_state.chat + example -%}
  {%- set softcot_state.asked = softcot_state.asked + [(softcot_state.chat | length) - 2] -%}
{%- endfor -%}
{%- set softcot_state.chat = softcot_state.chat + messages | list -%}
{%- for message in softcot_state.chat -%}
  {%- if message['role'] == 'user' -%}{%- set softcot_state.last = loop.index0 -%}{%- endif -%}
{%- endfor -%}
{%- for message in softcot_state.chat -%}
  {%- set is_question = loop.index0 == softcot_state.last -%}
  {%- set is_reply = message['role'] == 'assistant' and loop.index0 > softcot_state.last -%}
  {%- set given = message['content'] | default(none) -%}
  {%- set softcot_state.text = given -%}
  {%- if given is not none -%}
    {%- if given is not string -%}
      {%- if given | rejectattr('text', 'defined') | list -%}
        {{- raise_exception('SoftCoT reads text alone.') -}}
      {%- endif -%}
      {%- set softcot_state.text = given | map(attribute='text') | join -%}
    {%- endif -%}
    {%- set whole = softcot_state.text -%}
    {%- set is_own_system = message['role'] in ('system', 'developer') and whole == softcot.system -%}
    {%- set headers = [] if is_reply or is_own_system else softcot.headers -%}
    {%- set start = [softcot_words | trim] if is_question and softcot.least_instruction else [] -%}
    {%- for text in softcot.specials + start + headers -%}
      {%- if text[1:] and text in whole -%}
        {%- set softcot_state.text = softcot_state.text.replace(text, text[:1] ~ softcot.joiner ~ text[1:]) -%}
      {%- endif -%}
    {%- endfor -%}
    {%- if softcot_words and (is_question or loop.index0 in softcot_state.asked) -%}
      {%- set softcot_state.text = softcot_words ~ softcot.before_question ~ softcot_state.text -%}
    {%- endif -%}
    {%- if is_question and softcot_count -%}
      {%- set slots = softcot.slot * (softcot_count + softcot.markers) -%}
      {%- set softcot_state.slots = softcot.before_thoughts ~ slots ~ softcot.after_thoughts -%}
    {%- endif -%}
    {%- if is_question and not softcot.in_reply -%}
      {%- set softcot_state.text = softcot_state.text ~ softcot_state.slots -%}
    {%- elif is_reply and softcot.in_reply -%}
      {%- set softcot_state.text = softcot_state.slots ~ softcot_state.text -%}
      {%- set softcot_state.slots = '' -%}
    {%- endif -%}
  {%- endif -%}
  {%- if given is none or softcot_state.text == given -%}
    {%- set softcot_state.messages = softcot_state.messages + [message] -%}
  {%- else -%}
    {%- set keys = message.keys() | list -%}
    {%- set count = keys | length -%}
    {%- if count > MOST_KEYS -%}{{- raise_exception('A message may have MOST_KEYS keys at most.') -}}{%- endif -%}
    {%- set softcot_state.messages = softcot_state.messages + [{SAME_KEYS, 'content': softcot_state.text}] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = softcot_state.messages -%}
""".replace("SAME_KEYS", _SAME_KEYS).replace("MOST_KEYS", str(_MOST_KEYS))


class PromptLayout:
    """Gives the backbone's tokenizer the slot token and the template, and reads the prompts that those write.

    The tokenizer is changed in place. `num_markers` are the slots beside the thoughts, for a method that encloses them.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: SoftCoTConfig, num_markers: int = 0) -> None:
        self.tokenizer, self.config, self.num_markers, self._written = tokenizer, config, num_markers, ""
        # A tokenizer that is loaded from a model's folder goes on writing these, whatever the config comes to say.
        self._stored_form: tuple[str, str] | None
        self._stored_form, self.stored_slots = self._form() if END_OF_PRELUDE in template_of(tokenizer) else (None, 0)
        tokenizer.add_tokens([AddedToken(SLOT_TOKEN, special=True, normalized=False)], special_tokens=True)
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"  # only init_kwargs is saved
        self.slot_id: int = tokenizer.convert_tokens_to_ids(SLOT_TOKEN)
        self.refresh()

    def refresh(self) -> None:
        """Write the template again, if the config's settings have changed."""
        if self._written == self._settings():
            return
        self._write_template()
        samples = self._samples(_QUESTION, num_thoughts=1)
        starts = [before.rpartition(_QUESTION)[0] for before, _ in samples]
        # In any decoded prompt, these stand right before the question, and between it and the slots.
        self._before_question = self._common_end(list(map(self._as_decoded, starts)))
        self._after_question = self._as_decoded(samples[0][0].rpartition(_QUESTION)[2]).strip()
        if not self._before_question:
            raise ValueError("This tokenizer cannot write the text before the question. Give another `instruction`.")

        start_ids = list(map(self._ids_before_a_word, starts))
        self.lead_ids = _common_end_ids(start_ids)
        self.opening_ids, self.example_ids = start_ids[0][: len(start_ids[0]) - len(self.lead_ids)], list[int]()
        if self.config.examples:
            self._find_examples()
        self._own_form = self._stored_form and self._form()[0]
        self._turn_separators: tuple[str, str, str] | None = None
        self._written = self._settings()

    def refuse_stored_form(self, ids: Tensor, mask: Tensor) -> None:
        """Raise for prompts that a stored tokenizer wrote, if the model has been given other settings since."""
        self.refresh()
        if not self._stored_form or not self._own_form or self._stored_form == self._own_form:
            return
        forms = sorted([self._own_form, self._stored_form], key=lambda form: -len("".join(form)))
        for text in (_one_slot(decode(self.tokenizer, row)) for row in unpadded(ids, mask)):
            matching = [form for form in forms if text.startswith(form[0]) and form[1] in text]
            if matching[:1] == [self._stored_form]:  # the longer form wins, since it may hold the shorter
                raise ValueError(
                    "This prompt has the settings that are stored in the model's folder, and the model has been given "
                    "others. Build it with `model.tokenizer`, and give a pipeline `tokenizer=model.tokenizer`."
                )

    def as_in_prompt(self, question: str) -> str:
        """The question as a prompt's ids give it back, so that the assistant reads in `solve` as in training."""
        return self._as_decoded(escape(question, self._escaped_in_question)).strip()

    def questions(self, rows: list[list[int]]) -> tuple[list[str], int]:
        """Each unpadded row's question, and the number of slots, which all the rows must share."""
        counts = sorted({row.count(self.slot_id) for row in rows})
        if counts == [0]:
            raise ValueError(
                "The input has no slots for the thoughts. Build it with the model's tokenizer (`apply_chat_template` "
                "or `tokenize_example`), and see that truncation leaves the slots in. Give trl chats, and "
                "`processing_class=model.tokenizer`. To run the bare backbone, use `with model.disable_thoughts():`."
            )
        if len(counts) > 1:
            raise ValueError(f"Every row of a batch needs the same number of slots, and these have {counts}.")
        if any(len(set(row[row.index(self.slot_id) :][: counts[0]])) > 1 for row in rows):
            raise ValueError("A row's slots must stand together, after its one question. Examples cannot be packed.")
        return [self._split(row)[1] for row in rows], counts[0]

    def reply_in(self, row: list[int]) -> str:
        """The reply in a training example."""
        header = self._as_decoded(self._samples(_QUESTION, num_thoughts=1)[0][1])
        reply = decode(self.tokenizer, row).rpartition(SLOT_TOKEN)[2].strip().removeprefix(header.strip())
        return decode(self.tokenizer, encode(self.tokenizer, reply), skip_special_tokens=True).strip()

    def earlier_in(self, row: list[int]) -> str:
        """The turns before a prompt's question, one after another, without the system prompt and the roles."""
        text = self._split(row)[0]
        separators = self._turn_separators = self._turn_separators or self._find_turn_separators()
        before_user, _, after_reply = separators
        if (start := text.find(before_user)) < 0:
            return ""
        text = text[start:].rstrip().removesuffix(after_reply)
        for separator in sorted(filter(None, [*separators, *special_tokens(self.tokenizer)]), key=len)[::-1]:
            text = text.replace(separator, "\0")
        return "\n".join(filter(None, map(str.strip, text.split("\0"))))

    def earlier_as_in_prompt(self, turns: Turns) -> str:
        """The text that `earlier_in` finds in any prompt that has these turns before its question."""
        return self.earlier_in(encode(self.tokenizer, prompt_text(self.tokenizer, "?", 1, turns))) if turns else ""

    @property
    def frame_ids(self) -> list[int]:
        return [*self.opening_ids, *self.example_ids, *self.lead_ids]

    def frame_places(self, row: list[int]) -> dict[int, int]:
        """For each place in an unpadded row that has a token of the frame, that token's number in the frame.

        The lead stands before the last question of any chat, and the examples after any system prompt. The opening
        counts only if the chat starts with all of it, which one with a system prompt of its own does not. A row without
        slots has no frame.
        """
        prompt = row[: row.index(self.slot_id)] if self.slot_id in row else []
        if (lead := self._find(self.lead_ids, prompt, last=True)) is None:
            return {}
        opening, examples, earlier = self.opening_ids, self.example_ids, prompt[:lead]
        runs = (
            (opening, 0 if earlier[: len(opening)] == opening else None, 0),
            (examples, self._find(examples, earlier) if examples else None, len(opening)),
            (self.lead_ids, lead, len(opening) + len(examples)),
        )
        return {
            start + place: first + place
            for ids, start, first in runs
            if start is not None
            for place in range(len(common_start([prompt[start:], ids])))
        }

    def question_start(self, prompt: list[int]) -> int:
        """The place in an unpadded prompt where its last question starts, or 0 if no fixed text marks that."""
        lead = self._find(self.lead_ids, prompt, last=True) if self.lead_ids else None
        return 0 if lead is None else lead + len(common_start([prompt[lead:], self.lead_ids]))

    def _find_examples(self) -> None:
        """Split what comes before the lead into the opening, and the run that is the same after any system prompt."""
        samples = self._samples(_QUESTION, num_thoughts=1, softcot_examples=self.config.examples)[:-1]
        starts = [self._ids_before_a_word(before.rpartition(_QUESTION)[0]) for before, _ in samples]
        starts = [ids[: len(ids) - len(self.lead_ids)] for ids in starts]
        self.example_ids, added = _common_end_ids(starts), len(starts[0]) - len(self.opening_ids)
        if len(self.example_ids) < added / 2:  # this template puts the system prompt after them, in the last turn
            self.example_ids = common_start(starts)
        self.opening_ids = starts[0][: self._find(self.example_ids, starts[0])]

    def _find(self, run: list[int], ids: list[int], last: bool = False) -> int | None:
        """Where a run starts. A tokenizer may merge its last token, or its last white space, with what follows."""
        sought, starts = run[:-1] or run, range(len(ids))[:: -1 if last else 1]
        while sought[1:] and decode(self.tokenizer, run[len(sought) - 1 :]).isspace():
            sought = sought[:-1]
        return next((n for n in starts if ids[n] == sought[0] and ids[n : n + len(sought)] == sought), None)

    def _form(self) -> tuple[tuple[str, str], int]:
        """The text before and after the question in a chat of one turn, and its number of slots."""
        text = self._as_decoded(chat_text(self.tokenizer, [{"role": "user", "content": _QUESTION}]))
        before, _, after = _one_slot(text).rpartition(_QUESTION)
        return (before, after), text.count(SLOT_TOKEN)

    def _settings(self) -> str:
        return repr([self.tokenizer.chat_template, *(getattr(self.config, name) for name in PROMPT_SETTINGS)])

    def _write_template(self) -> None:
        config, tokenizer = self.config, self.tokenizer
        check_text(config.instruction or "", "the instruction")
        check_text(config.system_prompt or "", "the system prompt")
        check_examples(config.examples or [])
        template = backbone_template(tokenizer)
        defaults = variable_defaults(config.chat_template_kwargs or {})
        user_header, headers = self._role_headers(defaults + template)
        settings = asdict(Separators(**config.layout or {})) | {
            "instruction": config.instruction or "",
            # Where a template has no header for the user's turn, something must show where the question starts.
            "least_instruction": "" if user_header else MINIMAL_INSTRUCTION,
            "system": config.system_prompt or "",
            "examples": config.examples or [],
            "num_thoughts": config.num_thoughts,
            "most_thoughts": MAX_THOUGHTS,
            "markers": self.num_markers,
            "in_reply": config.thought_position == "reply",
            "slot": SLOT_TOKEN,
            "joiner": WORD_JOINER,
            "specials": (specials := special_tokens(tokenizer)),
            "headers": headers,
        }
        start = "" if user_header else (config.instruction or MINIMAL_INSTRUCTION).strip()
        self.escaped = [*specials, *headers]  # the texts that a turn could use to pass for another turn
        self._escaped_in_question = [text for text in (*specials, start, *headers) if len(text) > 1]

        if "strftime_now" in template:
            defaults += fixed_date(config.prompt_date)
        if settings["in_reply"]:
            template = template.removesuffix("\n") + _POSTLUDE
        assignment = "{%- set softcot = " + json.dumps(settings, ensure_ascii=False) + " -%}\n"
        tokenizer.chat_template = assignment + defaults + _PRELUDE + END_OF_PRELUDE + template
        if config.system_prompt:
            try:
                chat_text(tokenizer, [{"role": "user", "content": "?"}])
            except ValueError as error:
                raise ValueError(f"{error} Give the text as `instruction` in place of `system_prompt`.") from error

    def _role_headers(self, template: str) -> tuple[str, list[str]]:
        """In the backbone's own template, the header of a user's turn, and those of all the roles."""
        samples = self._samples(SLOT_TOKEN, chat_template=template)
        user = self._common_end([before for before, _ in samples])
        headers, specials = [user, samples[0][1].strip()], special_tokens(self.tokenizer)
        if not any(special in user for special in specials):  # so roles are written as plain words
            # A user's header may begin with what two special tokens have in common, as `<s>` and `</s>` do.
            words = re.compile("|".join(map(re.escape, specials))).split
            headers[0] = min(user, words(samples[0][0])[-1].strip(), key=len)
            systems = (before.partition(_SYSTEM_PROMPT)[0] for before, _ in samples if _SYSTEM_PROMPT in before)
            headers += [words(system)[-1].strip().removeprefix(headers[0]).strip() for system in systems]
        return user, [text for text in dict.fromkeys(headers) if len(text) > 1]

    def _split(self, row: list[int]) -> tuple[str, str]:
        """The text before a prompt's question, and the question."""
        text = decode(self.tokenizer, row[: row.index(self.slot_id)]).rstrip().removesuffix(self._after_question)
        earlier, found, question = text.rpartition(self._before_question)
        if not found:
            raise ValueError(
                f"The start of the question ({self._before_question!r}) is not in the input: it was truncated away, "
                "or the prompt did not come from `model.tokenizer`. Shorten the question instead of truncating."
            )
        return earlier, question.strip()

    def _find_turn_separators(self) -> tuple[str, str, str]:
        """In any decoded chat, the text before an earlier user turn, before its reply, and after its reply."""
        turns = [{"role": "user", "content": _EARLIER_QUESTION}, {"role": "assistant", "content": _EARLIER_REPLY}]
        samples = self._samples(_QUESTION, turns, num_thoughts=1)
        chats = [self._as_decoded(before).rpartition(self._before_question)[0] for before, _ in samples]
        backwards = [encode(self.tokenizer, chat.partition(_EARLIER_QUESTION)[0])[::-1] for chat in chats]
        before_user = decode(self.tokenizer, common_start(backwards)[::-1])  # by tokens, so no special one is cut
        before_reply, _, after_reply = chats[0].partition(_EARLIER_QUESTION)[2].partition(_EARLIER_REPLY)
        return before_user.strip(), before_reply.strip(), after_reply.strip()

    def _samples(self, content: str, turns: Iterable[dict[str, str]] = (), **options: Any) -> list[tuple[str, str]]:
        """The text before and after the slot, in chats of each opening that have `turns` and end with `content`.

        They have no worked examples, unless `options` give some.
        """
        samples, options = [], {"softcot_examples": []} | options
        for opening in _CHAT_OPENINGS:
            try:
                text = chat_text(self.tokenizer, [*opening, *turns, {"role": "user", "content": content}], **options)
            except ValueError:  # some templates allow no system turn
                if not opening:
                    raise
            else:
                before, _, after = text.partition(SLOT_TOKEN)
                samples.append((before, after))
        return samples

    def _as_decoded(self, text: str) -> str:
        return decode(self.tokenizer, encode(self.tokenizer, text))

    def _ids_before_a_word(self, text: str) -> list[int]:
        """The tokens of `text` as they are when a word follows it. Alone, its last line breaks may be merged."""
        return common_start([encode(self.tokenizer, text + word) for word in ("What", "How")])

    def _common_end(self, texts: list[str]) -> str:
        """What all the texts end with, from its last special token on."""
        end = os.path.commonprefix([text[::-1] for text in texts])[::-1]
        return end[max([0, *(end.rfind(special) for special in special_tokens(self.tokenizer))]) :].strip()


def _one_slot(text: str) -> str:
    return re.sub(f"(?:{re.escape(SLOT_TOKEN)})+", SLOT_TOKEN, text)


def _common_end_ids(rows: Sequence[list[int]]) -> list[int]:
    return common_start([ids[::-1] for ids in rows])[::-1]


def common_start(rows: Sequence[list[int]]) -> list[int]:
    """The leading tokens that all the rows have in common."""
    return list(os.path.commonprefix(rows))


def backbone_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """The tokenizer's template without any layout around it."""
    # Jinja drops one line break from the end of a template, so the postlude takes its place.
    return template_of(tokenizer).rpartition(END_OF_PRELUDE)[2].replace(_POSTLUDE, "\n")


def is_laid_out(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the tokenizer has a whole template from a `PromptLayout`."""
    with suppress(ValueError):
        chat = [{"role": "user", "content": _QUESTION}]
        return END_OF_PRELUDE in template_of(tokenizer) and _QUESTION in chat_text(tokenizer, chat)
    return False
