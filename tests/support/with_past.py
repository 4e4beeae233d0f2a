"""A language model whose KV cache is plain inputs and outputs, as Optimum exports it."""

import torch
import transformers


class WithPast(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask, positions, *pasts):
        cache = transformers.DynamicCache(config=self.model.config)
        for layer, keys, values in zip(cache.layers, pasts[::2], pasts[1::2], strict=True):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        logits = self.model(tokens, mask, positions, cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))
