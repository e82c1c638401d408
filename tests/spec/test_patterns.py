import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowpact.platforms.samples import sample
from rowpact.runtime.core.columns import Column
from rowpact.spec.patterns import portable_pattern

PATTERNS = [r"^[A-Z]{2}-\d+$", r"(a|b.)*c?", r"\w+@\w+\.(?:com|org)", r"[^\s,]+?\S", r"a{b}\/"]


@pytest.mark.parametrize("pattern", PATTERNS)
@given(data=st.data())
def test_the_portable_form_matches_the_same_text(pattern, data):
    alphabet = "abc@.,-/{}AZ09 \n"
    text = data.draw(st.text(alphabet) | st.from_regex(pattern, fullmatch=True))
    if text.isascii() and not set(text) & set("\v\f"):
        expected = re.fullmatch(pattern, text, re.ASCII)
        assert bool(re.fullmatch(portable_pattern(pattern), text)) == bool(expected)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_made_values_match(pattern):
    column = Column("x", "string", pattern=portable_pattern(pattern))
    assert all(re.fullmatch(pattern, sample(column.json_schema(), n)) for n in range(12))


@pytest.mark.parametrize("pattern", [r"(a)\1", r"\bx", "a(?=b)", "a++", "[a&&b]", "a|^b", r"[\D]"])
def test_what_differs_between_platforms_is_refused(pattern):
    with pytest.raises(ValueError, match=r"differ|drop"):
        portable_pattern(pattern)
