"""A reply's text as its tokens come, against decoding it whole."""

from random import Random

import pytest
from tiny import make_tokenizer

from softcot_hf.prompting.examples import ReplyDecoder
from softcot_hf.serving.reply_text import TextStream


@pytest.fixture(scope="module", params=["llama", "mistral"])
def tokenizer(request):
    return make_tokenizer(request.param)


def pieces(tokenizer, ids, stops=()):
    stream = TextStream(ReplyDecoder(tokenizer), stops)
    return [*(stream.add(token) for token in ids if not stream.stopped), stream.finish()]


def test_any_tokens_stream_to_their_whole_text(tokenizer):
    random = Random(0)
    for _ in range(200):
        ids = [random.randrange(random.choice([8, len(tokenizer)])) for _ in range(12)]  # many are special
        assert "".join(pieces(tokenizer, ids)) == tokenizer.decode(ids, skip_special_tokens=True)


def test_a_character_of_several_tokens_comes_whole():
    tokenizer = make_tokenizer("llama")
    ids = tokenizer.encode("é日😀", add_special_tokens=False)
    assert pieces(tokenizer, ids) == ["", "é", "", "", "日", "", "", "", "😀", ""]
    assert pieces(tokenizer, ids, ["😀"]) == ["", "é", "", "", "日", "", "", "", "", ""]


def test_no_part_of_a_stop_string_is_given_and_a_false_start_is_not_lost(tokenizer):
    random = Random(0)
    for _ in range(200):
        text, stop = ("".join(random.choices("ab.", k=length)) for length in (14, 3))
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert "".join(pieces(tokenizer, ids, ["never", stop])) == text.partition(stop)[0]
