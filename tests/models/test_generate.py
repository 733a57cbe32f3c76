"""Batching, streaming and sampling."""

from collections import Counter

import pytest
import torch

import hal

pytest.importorskip("transformers")
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from hal.models import Refused, Token, generate, load
from hal.models._runner.sampling import Sampler
from hal.models._runner.stream import stream

IDS = torch.arange(20) * 37 % 96
PROMPTS = [IDS[:11].tolist(), [5], IDS[4:].tolist()]


@pytest.mark.parametrize(("graph", "max_tokens"), [(False, 64), (True, 64), (True, 2)])
def test_a_batch_gets_transformers_greedy_answers_however_it_is_chunked(cpu, hybrid, graph, max_tokens):
    folder, stock = hybrid
    model = load(folder, cpu, capture=graph, max_tokens=max_tokens, block_size=4)
    answers = stream(generate(model, PROMPTS, 6, graph=graph), ["a", "b", "c"], str, lambda text: None)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert stock(torch.tensor([prompt + answer[:-1]])).logits[0, -6:].argmax(1).tolist() == answer


def test_bad_requests_are_refused_and_the_others_finish(cpu, hybrid):
    model = load(hybrid[0], cpu, max_position=20)
    alone = [token.id for token in generate(model, [[5]], 4)]
    events = list(generate(model, [[], [1] * 17, [5], [96], [-1], [1.0], "text", None], 4, stop=alone[2:3]))
    reasons = [event.reason for event in events if isinstance(event, Refused)]
    for reason, named in zip(reasons, ["empty", "too long", "96", "-1", "1.0", "str", "NoneType"], strict=True):
        assert named in reason
    assert [(event.request, event.id) for event in events[7:]] == [
        (2, id_) for id_ in alone[: alone.index(alone[2]) + 1]
    ]


def test_answers_stream_in_order_and_never_with_half_a_character():
    pieces = []
    events = [Refused(2, "empty"), Token(0, 0xC3, False), Token(1, 98, True), Token(0, 0xA9, False), Token(0, 33, True)]
    answers = stream(events, ["a", "b", "c"], lambda ids: bytes(ids).decode(errors="replace"), pieces.append)
    assert [piece for piece in pieces if piece] == ["> a\n", "é", "!\n\n", "> b\nb\n\n", "> c\nrefused: empty\n\n"]
    assert answers == [[0xC3, 0xA9, 33], [98], None]


def test_prompts_may_be_tensors_or_arrays(cpu, hybrid):
    model = load(hybrid[0], cpu)
    assert list(generate(model, [IDS, IDS.numpy()], 2)) == list(generate(model, [IDS.tolist()] * 2, 2))


def test_a_seed_fixes_the_answers_however_they_are_batched(cpu, hybrid):
    def answers(seed, max_tokens):
        model = load(hybrid[0], cpu, max_tokens=max_tokens)
        events = generate(model, [*PROMPTS, [5]], 8, temperature=1.0, top_p=0.9, seed=seed)
        return stream(events, ["", "", "", ""], str, lambda text: None)

    first = answers(1, 64)
    assert first == answers(1, 3) != answers(2, 64)
    assert first[1] != first[3]  # the same prompt twice


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([0.3, 1.0, 4.0]), st.sampled_from([1e-9, 0.5, 0.9, 1.0]))
def test_draws_follow_the_distribution_that_transformers_samples_from(seed, temperature, top_p):
    logits = 2 * torch.randn(1, 12, generator=torch.manual_seed(seed))
    logits[0, seed % 12] = -torch.inf
    expected = transformers.TopPLogitsWarper(top_p)(None, logits / temperature).softmax(1)[0]
    count = 600
    drawn = Counter(Sampler(temperature, top_p, seed).choose(logits.expand(count, -1), [(0, i) for i in range(count)]))
    found = torch.tensor([drawn[token] / count for token in range(12)])
    assert not found[expected == 0].any()
    assert ((found - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt() + 1 / count).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature is -1"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_p": 0}, "top_p is 0"),
        ({"top_p": 90}, "top_p is 90"),
        ({"seed": "a"}, "seed is 'a'"),
        ({"max_new_tokens": 1.5}, "max_new_tokens is 1.5"),
        ({"graph": True}, "capture=True"),
    ],
)
def test_impossible_options_are_named(cpu, hybrid, options, message):
    with pytest.raises(hal.InvalidInput, match=message):
        generate(load(hybrid[0], cpu), [[5]], **options)
