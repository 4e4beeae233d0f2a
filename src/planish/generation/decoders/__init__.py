"""Language models as the engine runs them: tokens and a KV cache go in, and logits come out."""
