"""The options of a request, and their defaults in a model's generation config."""

from __future__ import annotations

import math
import reprlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from planish.errors import InputError, ModelError

_MOST_STOPS = 64
_NUMBERS = {
    "max_new_tokens": (Integral, lambda x: x >= 0, "an integer of at least 0"),
    "temperature": (Real, lambda x: 0 <= x < math.inf, "a number of at least 0"),
    "top_p": (Real, lambda x: 0 <= x <= 1, "a number from 0 to 1"),
    "top_k": (Integral, lambda x: x >= 0, "an integer of at least 0"),
    "repetition_penalty": (Real, lambda x: 1e-6 < x < 1e6, "a positive number, such as 1.1"),
    "seed": (Integral, lambda _: True, "an integer"),
}
# What a generation config may ask for and planish cannot do, with the value that asks for nothing.
_UNSUPPORTED = {
    **dict.fromkeys(["bad_words_ids", "begin_suppress_tokens", "sequence_bias"]),
    **dict.fromkeys(["suppress_tokens", "exponential_decay_length_penalty"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "watermarking_config"]),
    **dict.fromkeys(["min_length", "min_new_tokens", "no_repeat_ngram_size"], 0),
    **dict.fromkeys(["guidance_scale", "num_beams"], 1),
}
_UNSUPPORTED_IN_SAMPLING = {"min_p": 0, "epsilon_cutoff": 0, "eta_cutoff": 0, "typical_p": 1}


@dataclass(frozen=True)
class Options:
    max_new_tokens: int | None = None
    """None goes on to the model's greatest length."""
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    repetition_penalty: float = 1
    seed: int = 0
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False

    @staticmethod
    def of(given: Mapping[str, Any], config: Mapping[str, Any]) -> Options:
        """An option that is left out, or is None, takes its value in the generation config."""
        names = [field.name for field in fields(Options)]
        for name in given.keys() - names:
            raise InputError(f"unknown option {name!r}; the options are {', '.join(names)}")
        defaults = {name: config.get(name) for name in names if name in _NUMBERS}
        defaults |= {"stop": config.get("stop_strings"), "seed": secrets.randbits(63)}
        if not config.get("do_sample"):
            defaults["temperature"] = 0
        elif defaults["temperature"] is None:
            defaults["temperature"] = 1
        values = {k: x for each in (defaults, given) for k, x in each.items() if x is not None}
        options = Options(**{name: _checked(name, value) for name, value in values.items()})
        unsupported = _UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if options.temperature else {})
        for name, neutral in unsupported.items():
            if config.get(name) not in (None, neutral, []):
                raise ModelError(
                    f"the model's generation config sets {name}, which planish does not support;"
                    " set it to None in the generator's `config` to go without"
                )
        return options


def _checked(name: str, value: Any) -> Any:
    if name == "stop":
        stops = [value] if isinstance(value, str) else value
        is_list = isinstance(stops, list | tuple) and len(stops) <= _MOST_STOPS
        if is_list and all(isinstance(stop, str) and stop for stop in stops):
            return tuple(stops)
        expected = f"a text or a list of up to {_MOST_STOPS} texts, none of them empty"
    elif name == "ignore_eos":
        if isinstance(value, bool):
            return value
        expected = "true or false"
    else:
        kind, is_valid, expected = _NUMBERS[name]
        if isinstance(value, kind) and not isinstance(value, bool) and is_valid(value):
            return int(value) if kind is Integral else float(min(value, 1e30))  # type: ignore
    raise InputError(f"{name} must be {expected}, not {reprlib.repr(value)}")
