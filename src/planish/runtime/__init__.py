"""The runtime (private but for `Program`): checks a call, picks a variant, runs its segments."""
