"""Greedy generation by GPT-2 with a key-value cache. It needs the extras `torch` and `models`."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tensorglass as tg

REPOSITORY, PROMPT, LENGTH = "openai-community/gpt2", "A compiler that you can see through", 24


class Step(torch.nn.Module):
    """From new tokens and the cache, to the scores of the next token and a longer cache."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, cache):
        past = DynamicCache(zip(cache[::2], cache[1::2], strict=True))
        scores = self.model(tokens, past_key_values=past, logits_to_keep=1).logits
        return scores[0, 0], *(x for layer in past.layers for x in (layer.keys, layer.values))


def empty_cache(config, length=0):
    """The keys and the values of each layer. Where heads are grouped, each group has one of each."""
    groups = getattr(config, "num_key_value_heads", config.num_attention_heads)
    shape = 1, groups, length, config.hidden_size // config.num_attention_heads
    return [torch.zeros(shape) for _ in range(2 * config.num_hidden_layers)]


def exported(model):
    """With the number of new tokens and the length of the cache both symbolic."""
    new, old = (torch.export.Dim(name, max=model.config.max_position_embeddings // 2) for name in ("new", "old"))
    tokens, cache = torch.zeros((1, 3), dtype=torch.int64), empty_cache(model.config, 5)
    return torch.export.export(Step(model).eval(), (tokens, cache), dynamic_shapes=({1: new}, [{2: old}] * len(cache)))


def generate(step, prompt, cache, length):
    tokens, new = [], prompt
    while len(tokens) < length:
        scores, *cache = step(np.array([new]), *cache)
        tokens += (new := [int(scores.argmax())])
    return tokens


if __name__ == "__main__":
    tokenizer, model = AutoTokenizer.from_pretrained(REPOSITORY), AutoModelForCausalLM.from_pretrained(REPOSITORY)
    prompt, step = tokenizer.encode(PROMPT), tg.compile(tg.load(exported(model)))
    tokens = generate(step, prompt, [x.numpy() for x in empty_cache(model.config)], LENGTH)
    print(PROMPT + tokenizer.decode(tokens))
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=LENGTH, do_sample=False, pad_token_id=0)
    assert tokens == expected[0, len(prompt) :].tolist(), "PyTorch gives other tokens"
