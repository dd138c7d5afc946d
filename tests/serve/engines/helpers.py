"""Engines in the test's own process, and modules for them to host."""

import random

import torch
from torch import nn

from serve.engines.load import load_engine
from serve.engines.messages import Sampling, TextRequest, TextUpdate
from serve.settings import ModelSettings


def warmed(cache_dir, **settings):
    """A ready engine, and the list that its events go to."""
    events = []
    settings = ModelSettings(name="model", **settings)
    engine = load_engine(settings, cache_dir, events.append, watch_onednn=False)
    engine.warm()
    return engine, events


def of_type(events, *kinds):
    return [event for event in events if isinstance(event, kinds)]


def request(id, prompt, generated=(), max_tokens=8, seed=7, ignore_eos=True, **sampling):
    sampling = Sampling(max_tokens, seed, ignore_eos=ignore_eos, **sampling)
    return TextRequest(id, list(prompt), sampling, list(generated))


def generate(engine, *requests):
    """Run until idle. Returns each request's merged updates by id, and every step's stats."""
    for each in requests:
        engine.add(each)
    results, steps = {}, []
    while not engine.idle:
        updates, stats = engine.step()
        steps.append(stats)
        for update in updates:
            merged = results.setdefault(update.id, TextUpdate(update.id))
            assert not (merged.finish_reason or merged.error), "an update followed the last"
            if update.prompt_logprobs is not None:
                assert not merged.tokens, "prompt log-probabilities come first, once"
                merged.prompt_logprobs = update.prompt_logprobs
            merged.tokens += update.tokens
            merged.logprobs += update.logprobs
            merged.finish_reason, merged.error = update.finish_reason, update.error
            merged.cached_tokens = update.cached_tokens
    assert engine.load.kv_usage == 0
    return results, steps


class Oracle:
    """A drafter that knows the answers, and spoils one draft in four. It ignores what they cost."""

    def __init__(self, requests, answers):
        self.texts = {each.id: each.prompt + answers[each.id].tokens for each in requests}
        self.random = random.Random(0)

    def propose(self, plan):
        plan.spend(1e9)
        for sequence in plan.drafts:
            for token in self.texts[sequence.id][len(sequence.tokens) :][:5]:
                if not plan.offer(sequence, token ^ (self.random.random() < 0.25), 1.0):
                    break

    def forget(self, request_id):
        pass


class Scorer(nn.Module):
    """Two inputs and two outputs. An id outside its table makes it fail."""

    def __init__(self, width):
        super().__init__()
        self.table = nn.Embedding(10, width)
        self.project = nn.Linear(width, 3)

    def forward(self, ids, offset):
        scores = self.project(self.table(ids) + offset)
        return scores, scores.argmax(1)


class Total(nn.Module):
    def forward(self, values):
        return torch.sum(values, dim=0)
