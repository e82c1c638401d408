import pytest
from hypothesis import given
from hypothesis import strategies as st

from rowpact.runtime.core.prompts import render, text_form
from rowpact.spec.templates import parse_template

awkward_text = st.text(st.sampled_from("{}{}%#$\\'\"|\n a") | st.characters())


@given(awkward_text, awkward_text, awkward_text)
def test_any_text_and_any_value_reach_the_model_as_typed(before, value, after):
    def escaped(text):
        return "{{ '{' }}".join(text.split("{"))

    template = escaped(before) + "{{ text }}" + escaped(after)
    assert render(parse_template(template), {"text": value}) == before + value + after


@given(awkward_text.filter(lambda text: "{{" not in text))
def test_only_double_braces_are_special(text):
    assert render(parse_template(text), {}) == text


@pytest.mark.parametrize(
    ("template", "value", "expected"),
    [
        ("{{x|truncate(2)}}", "é😀z", "é😀"),
        ("{{ x | default('a }} b') }}", None, "a }} b"),
        ("{{ x | default('none') }}", "", ""),
        ("{{ x | default('none') | truncate(2) }}", None, "no"),
        ("{{ x | truncate(2) | default('none') }}", None, "none"),
        ("{{{ x }}}", 0, "{0}"),
        ("{{ '{{' }} x }}", 1, "{{ x }}"),
    ],
)
def test_filters_and_braces(template, value, expected):
    assert render(parse_template(template), {"x": value}) == expected


def test_each_type_has_one_text_form():
    values = [True, 3, 3.0, -0.0, 1e-7, 1e21, {"a": [1.5, None, 'é"']}]
    expected = ["true", "3", "3", "0", "0.0000001", "1" + "0" * 21, '{"a":[1.5,null,"é\\""]}']
    assert list(map(text_form, values)) == expected


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_keeps_its_value(number):
    assert float(text_form(number)) == number
