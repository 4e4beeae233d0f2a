import pytest

from planish.generation.detokenizer import Detokenizer


def decode(tokens):
    return bytes(tokens).decode(errors="replace")


def pieces(data, stops=()):
    text, found = Detokenizer(decode, "é".encode() * 4, stops), []
    for token in data:
        found.append(text.add(token))
        if text.has_stopped:
            break
    return [piece for piece in (*found, text.finish()) if piece], text


def test_no_character_is_split():
    assert pieces("a☃😀".encode())[0] == ["a", "☃", "😀"]


@pytest.mark.parametrize("data", [b"a\xff\xfeb", b"ab\xe2\x98", b"\x80" * 40 + b"z"])
def test_broken_characters_come_out_as_the_tokenizer_gives_them(data):
    assert "".join(pieces(data)[0]) == decode(data)


def test_a_stop_string_is_held_back_and_left_out():
    found, text = pieces(b"a<e<end>more", ["<end>", "zzz"])
    assert (found, text.text, text.tokens_before_stop) == (["a", "<e"], "a<e", 3)
    assert pieces(b"a<en", ["<end>"])[0] == ["a", "<en"]
