import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memtune import UserError
from memtune.config.encoding import open_text


def decoded(content):
    with open_text(lambda: io.BytesIO(content), "file") as file:
        return file.read()


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.text("abc déèüñç€–“”’,\n", max_size=40), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
def test_any_short_text_in_unicode_reads_back(text, encoding):
    assert decoded(f"text\n{text}".encode(encoding)) == f"text\n{text}"


@pytest.mark.parametrize("word", ["café", "é", "naïve – “so”", "5 €", "Größe", "año", "it’s", "„viel Spaß“"])
@pytest.mark.parametrize("lines_before", [0, 100_000])
def test_one_word_in_windows_1252_is_found_however_late_it_comes(word, lines_before, notices):
    text = "question,answer\n" * lines_before + f"{word},b\n"
    assert decoded(text.encode("cp1252")) == text
    assert f"(line {lines_before + 1})" in notices[0]


TEXTS = {
    "emoji": '{"text": "hi 😀"}\n',
    "numbers": "1,2.5,300\n" * 900,
    "another alphabet first": "вопрос,answer\n" + "what is tea,a drink\n" * 900,
    "many lines": '{"text": "你好 and more"}\n' * 9000,
    "one line": '{"text": "x' + "é好" * 90_000 + '"}',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", TEXTS)
def test_text_with_no_mark_reads_back_wherever_the_sample_cuts_it(name, encoding):
    assert decoded(TEXTS[name].encode(encoding)) == TEXTS[name]


@pytest.mark.parametrize(
    "text", ["\x1b[1ma\x1b[0m\x01\x02\n", "question,answer\n" * 900 + "a\0,b\n", "é,b\n" * 20 + "a\0,b\n"]
)
def test_control_characters_do_not_make_utf8_another_encoding(text):
    assert decoded(text.encode()) == text


@pytest.mark.parametrize("text", ["\x1b[1mcafé\x1b[0m,b\n" * 500, "café\x1a"], ids=["colours", "end mark"])
def test_control_characters_do_not_hide_windows_1252(text):
    assert decoded(text.encode("cp1252")) == text


@pytest.mark.parametrize("good_lines", [1, 50, 5000])
def test_a_mixture_is_refused_with_the_line_of_its_stray_byte(good_lines):
    with pytest.raises(UserError, match=f"line {good_lines + 1}: not valid UTF-8"):
        decoded("café 你好\n".encode() * good_lines + b"caf\xe9\n")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1251", "Да"), ("cp1251", "Что такое PyTorch? Это — библиотека"), ("koi8-r", "Привет"), ("cp1253", "Καλημέρα"),
     ("gbk", "你好"), ("shift_jis", "こんにちは"), ("euc-kr", "안녕하세요")],
)  # fmt: skip
def test_another_alphabet_is_refused_and_not_garbled(encoding, text):
    with pytest.raises(UserError, match=r"line 2: .*dataset\.encoding"):
        decoded(f"question,answer\n{text},b\n".encode(encoding))


def test_the_notice_shows_words_by_which_a_wrong_guess_can_be_seen(notices):
    decoded("question,answer\nmęka,b\n".encode("cp1250"))
    assert "If 'mêka' looks wrong" in notices[0]
