"""The scheduler against a stand-in for a model, whose cache holds the tokens themselves."""

import random

import pytest

from planish.generation.pages import PAGE_TOKENS, PageAllocator
from planish.generation.request import Request
from planish.generation.scheduler import Scheduler


def following(tokens):
    return hash(tuple(tokens)) % 3


def alone(prompt, limit):
    tokens = list(prompt)
    while len(tokens) < limit:
        tokens.append(following(tokens))
    return tokens


@pytest.mark.parametrize("pages", [22, 40, 1000])
@pytest.mark.parametrize("seed", range(3))
def test_each_request_gets_what_it_would_alone(pages, seed):
    rng, cache = random.Random(seed), {}
    scheduler = Scheduler(PageAllocator(pages), shares_prefixes=True, on_release=id)
    stems = [[rng.randrange(3) for _ in range(600)] for _ in range(3)]
    prompts = [rng.choice(stems)[: rng.choice([1, 32, 33, 64, 100, 600])] for _ in range(80)]
    requests = [Request(list(x), limit=len(x) + rng.randrange(1, 100)) for x in prompts]
    arriving = requests[::-1]
    while (batch := scheduler.next_batch()) or arriving:
        scheduler.waiting += [arriving.pop() for _ in range(min(len(arriving), rng.randrange(3)))]
        rng.choice(requests).is_cancelled |= rng.random() < 0.01
        if batch is None:
            continue
        for request in batch.requests:
            slots = [(page, at) for page in request.pages for at in range(PAGE_TOKENS)]
            end = request.computed + batch.tokens
            for position in range(request.computed, end):
                cache[slots[position]] = request.tokens[position]
            assert [cache[slot] for slot in slots[:end]] == request.tokens[:end]
            assert all(0 < page <= pages for page in request.pages)
        scheduler.advance(batch)
        for request in batch.requests:
            if request.computed == len(request.tokens):
                request.append(following(request.tokens))
    for prompt, request in zip(prompts, requests, strict=True):
        assert request.is_cancelled or request.tokens == alone(prompt, request.limit)
    assert scheduler.pages.available == pages
    assert any(request.reused for request in requests)
