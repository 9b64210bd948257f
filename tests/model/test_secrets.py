import json
import shlex
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_lib.execution import redaction
from ci_lib.model.results.records import Fate, Outcome, RankResult, Verdict
from ci_lib.model.secrets import Secrets
from ci_lib.model.text import clip, headline

VALUE = "k3y-0123456789-abcdefghij"
SECRETS = Secrets(["KEY"], {"KEY": VALUE})


@pytest.mark.parametrize(
    "spell", [str, repr, json.dumps, shlex.quote, str.encode, lambda text: quote(text, safe="")]
)
@pytest.mark.parametrize("value", ["pass'w\\rd/zqzq\"é", "first zqzq line\n  second zqzq line\n"])
def test_a_value_is_hidden_however_it_is_quoted(value, spell):
    text = f"E   {spell(value)}".replace("\n", "\nE   ")
    assert "zqzq" not in Secrets(["KEY"], {"KEY": value}).hide(text)


@pytest.mark.parametrize("limit", range(8, 80))
def test_a_shortened_text_keeps_no_long_piece(limit):
    pieces = [VALUE[at : at + 6] for at in range(len(VALUE) - 5)]
    for shorten in (clip, headline):
        hidden = SECRETS.hide(shorten(f"{VALUE} and {VALUE} and {VALUE}", limit))
        assert not [piece for piece in pieces if piece in hidden]


@given(st.lists(st.sampled_from(["SECRET", "SECRET-2", "other!", "[", "x", "::"])).map("".join))
def test_hiding_can_be_repeated_and_undone(text):
    secrets = Secrets(
        ["MY_SECRET", "B", "C"], {"MY_SECRET": "SECRET", "B": "SECRET-2", "CI_LIB_CALLER_C": "other!"}
    )
    hidden = secrets.hide(text)
    assert (secrets.hide(hidden), secrets.reveal(hidden)) == (hidden, text)
    assert "other!" not in hidden


def test_a_short_value_is_a_setting():
    assert Secrets(["A", "UNSET"], {"A": "1"}).hide("rank 1") == "rank 1"


def test_every_text_of_a_record_is_covered_but_our_own_names():
    def verdict(text):
        rank = RankResult(0, Fate.FAILED, text, text, text, child=text)
        return Verdict(text, Outcome.FAILED, text, 1.0, (rank,), (text,), properties={text: text}, host=VALUE)

    assert SECRETS.hide(verdict(VALUE)) == verdict("{env:KEY}")


@pytest.mark.parametrize("before", [0, 1, 12, len(VALUE)])
def test_a_log_is_cleaned_across_its_chunks(tmp_path, before):
    filler = b"\xff" * (redaction._CHUNK - before)
    (tmp_path / "a.log").write_bytes(filler + VALUE.encode() + b"\r\nend")
    redaction.redact_logs(SECRETS, str(tmp_path))
    assert [log.read_bytes() for log in tmp_path.iterdir()] == [filler + b"{env:KEY}\r\nend"]
