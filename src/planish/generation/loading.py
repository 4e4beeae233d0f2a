"""Opens what a user calls a language model: an id, a folder, a file or a transformers model."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from planish import progress
from planish.errors import InputError, ModelError
from planish.extras import needing
from planish.generation.decoders.decoder import Decoder
from planish.generation.decoders.onnx import OnnxDecoder
from planish.generation.decoders.paged import PagedDecoder
from planish.jit.compiler import compile_source, open_source
from planish.runtime.device import Device

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class LanguageModel(NamedTuple):
    decoder: Decoder
    config: dict[str, Any]
    """Its generation config."""
    home: str | None
    """The id or the folder under which its tokenizer should be."""


def open_model(model: Any, device: Device, quantize: str | None) -> LanguageModel:
    if isinstance(model, str | os.PathLike):
        if file := _onnx_file(Path(model)):
            return _open_onnx(file, file.parent, device, quantize)
        is_path = os.path.isabs(model) or not isinstance(model, str) or model.startswith(".")
        if is_path and not os.path.exists(model):
            raise ModelError(f"cannot read {os.fspath(model)!r}: there is no such folder")
        return _open_transformers(_pretrained(os.fspath(model)), device, quantize, is_ours=True)
    if hasattr(model, "generation_config") or hasattr(model, "config"):
        return _open_transformers(model, device, quantize, is_ours=False)
    if isinstance(model, bytes) or hasattr(model, "SerializeToString"):
        return _open_onnx(model, None, device, quantize)
    raise InputError(
        f"expected an id, a path or a transformers model, not a {type(model).__name__}"
    )


def open_tokenizer(home: str | os.PathLike[str]) -> Any:
    """Return None for a folder that has none."""
    if os.path.isdir(home) and not any(Path(home, name).exists() for name in _TOKENIZER_FILES):
        return None
    with needing("generate", "a tokenizer"):
        import transformers
    with _reading(f"the tokenizer of {os.fspath(home)!r}"):
        return transformers.AutoTokenizer.from_pretrained(home, trust_remote_code=False)


def _pretrained(name: str) -> Any:
    with needing("generate", "planish.Generator"):
        import torch  # noqa: F401
        import transformers
    progress.report("loading the model")
    with _reading(repr(name)):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype="auto", trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):  # transformers would make them up.
        raise ModelError(f"{name!r} is not a whole language model: it lacks {missing[0]!r}")
    return model


def _open_transformers(
    model: Any, device: Device, quantize: str | None, *, is_ours: bool
) -> LanguageModel:
    """A model that the user loaded keeps its types. On a CPU, a checkpoint computes in float32."""
    from planish.generation.decoders.traced import TracedSource

    source = TracedSource(
        model, widens=is_ours and device.name == "cpu" and model.dtype.itemsize == 2
    )
    program = compile_source(source, device, quantize=quantize)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    decoder = _paged_decoder(device)(program, vocabulary, source.max_length)
    return LanguageModel(decoder, model.generation_config.to_dict(), model.name_or_path or None)


def _paged_decoder(device: Device) -> type[PagedDecoder]:
    if device.name == "cpu":
        return PagedDecoder
    from planish.generation.decoders.paged_gpu import GpuPagedDecoder  # It needs Triton.

    return GpuPagedDecoder


def _onnx_file(path: Path) -> Path | None:
    """A folder counts if it has no weights for transformers."""
    if not path.is_dir():
        return path if path.is_file() or path.suffix.lower() == ".onnx" else None
    if name := _json(path, "genai_config.json").get("model", {}).get("decoder", {}).get("filename"):
        return path / str(name)
    if any(file.suffix in (".safetensors", ".bin") for file in path.iterdir()):
        return None
    files = [x for folder in (path, path / "onnx") for x in folder.glob("*.[oO][nN][nN][xX]")]
    files = [x for x in files if x.stem in ("model", "decoder_model_merged")][:1] or files
    if len(files) > 1:
        raise InputError(f"{str(path)!r} has several ONNX files; name the decoder's")
    return files[0] if files else None


def _open_onnx(
    model: Any, folder: Path | None, device: Device, quantize: str | None
) -> LanguageModel:
    if folder and folder.name == "onnx" and not (folder / "config.json").exists():
        folder = folder.parent
    genai, config = _json(folder, "genai_config.json"), _json(folder, "config.json")
    about = genai.get("model", {})
    lengths = (
        about.get("context_length"),
        *map(config.get, ["max_position_embeddings", "n_positions"]),
    )
    program = compile_source(open_source(model, None, None), device, quantize=quantize)
    head_size = about.get("decoder", {}).get("head_size") or config.get("head_dim")
    decoder = OnnxDecoder(program, next(filter(None, lengths), None), head_size)
    settings = {"eos_token_id": about.get("eos_token_id", config.get("eos_token_id"))}
    settings |= genai.get("search") or _json(folder, "generation_config.json")
    return LanguageModel(decoder, settings, str(folder) if folder else None)


def _json(folder: Path | None, name: str) -> dict[str, Any]:
    if folder is None or not (folder / name).exists():
        return {}
    with _reading(repr(str(folder / name))):
        return dict(json.loads((folder / name).read_bytes()))


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Each library has errors of its own.
        raise ModelError(
            f"cannot read {what}: {str(error).strip().partition(chr(10))[0]}"
        ) from error
