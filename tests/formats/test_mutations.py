"""Damaged text gives a module or an error with a place, and nothing else. `make fuzz` tries many more."""

import random
import re
import signal

import pytest
from support import EXAMPLES, Compiled
from test_hlo_grammar import MODULES

import tensorglass as tg

_DEADLINE = 60
_TOKEN = re.compile(r"\w+|\s+|.")
STRANGERS = [
    *"{}[]()<>,=:%@\"'`\\#/*-.?\n\0é٣",
    "/*",
    "//",
    "...",
    "->",
    "ROOT",
    "ENTRY",
    "HloModule",
    "nan",
    "0",
    "-1",
]
STRANGERS += ["9" * 25, "9" * 5000, "1e999", "(" * 300, "[" * 300, "{" * 300, "f32[]", "()", "true", "token[]", "n"]


@pytest.fixture(scope="module")
def texts():
    hlo = [*MODULES.values(), (EXAMPLES / "convnet_gradient.hlo").read_text(encoding="utf-8")]
    written = [path.read_text(encoding="utf-8") for path in sorted(EXAMPLES.glob("*.tg"))]
    kernels = Compiled(tg.load(EXAMPLES / "softmax.tg"), threads=2).kernels.text(constants=True)
    return [*hlo, *(tg.parse(text).text(constants=True) for text in hlo), *[*written, kernels] * 6]


@pytest.fixture
def deadline():
    def give_up(*_):
        pytest.fail("it hangs")

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_DEADLINE)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous)


def mutated(text, choices):
    tokens = _TOKEN.findall(text)
    for _ in range(choices.choice([1, 1, 1, 2, 5])):
        at, other = choices.randrange(len(tokens)), choices.randrange(len(tokens))
        alike = [token for token in tokens if token[0].isdigit() == tokens[at][0].isdigit() and token[0].isalnum()]
        tokens[at : at + choices.choice([0, 1, 1, 1, 3])] = choices.choice(
            [[], [choices.choice(STRANGERS)], tokens[other : other + 9], *[choices.choices(alike or " ")] * 2]
        )
    text = "".join(tokens)
    return text[: choices.randrange(len(text) + 1)] if choices.random() < 0.15 else text


def outcome(step, *arguments):
    try:
        return step(*arguments)
    except tg.Error as error:
        assert error.location is not None and str(error)
        return None


def test_mutated_text(seed, texts, deadline):
    choices, read = random.Random(seed), 0
    for _ in range(100):
        text = mutated(choices.choice(texts), choices)
        if module := outcome(tg.parse, text):
            read += 1
            assert tg.parse(module.text(constants=True)) == module
            outcome(module.hlo)
            outcome(tg.compile, module, "interpreter")
    assert 0 < read < 100
