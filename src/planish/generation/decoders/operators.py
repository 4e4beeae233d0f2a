"""The paged KV cache's two operators, as PyTorch runs them and as planish reads them."""

from typing import Any

import torch

from planish.frontends.torch.registry import reads
from planish.ops.nn import paging

_library = torch.library.Library("planish", "FRAGMENT")
_library.define("write_pages(Tensor cache, Tensor new, Tensor pages, Tensor positions) -> Tensor")
_library.define("read_pages(Tensor cache, Tensor pages) -> Tensor")


def _write_pages(cache: Any, new: Any, pages: Any, positions: Any) -> Any:
    _, heads, page_tokens, _ = cache.shape
    page = pages.long().gather(1, positions // page_tokens)
    head = torch.arange(heads, device=new.device)[:, None]
    return cache.index_put((page[:, None], head, positions[:, None] % page_tokens), new)


def _read_pages(cache: Any, pages: Any) -> Any:
    return cache[pages.long()].transpose(1, 2).flatten(2, 3).contiguous()


def _pages_read(cache: Any, pages: Any) -> Any:
    (_, heads, page_tokens, features), (rows, width) = cache.shape, pages.shape
    return cache.new_empty(rows, heads, width * page_tokens, features)


_library.impl("write_pages", _write_pages, "CompositeExplicitAutograd")
_library.impl("read_pages", _read_pages, "CompositeExplicitAutograd")
torch.library.register_fake("planish::write_pages", lambda cache, *_: torch.empty_like(cache))
torch.library.register_fake("planish::read_pages", _pages_read)

write_pages, read_pages = (
    torch.ops.planish.write_pages.default,
    torch.ops.planish.read_pages.default,
)
reads(write_pages)(lambda _, *tensors: paging.write_pages(*tensors))
reads(read_pages)(lambda _, *tensors: paging.read_pages(*tensors))
