"""Text models, from a Hub repository or a folder: texts in, vectors or scores out. Needs the extra "text"."""

from __future__ import annotations

from gearline.lazy import needs_extra

with needs_extra("text"):
    from gearline.text.embedder import Embedder
    from gearline.text.reranker import Reranker

__all__ = ["Embedder", "Reranker"]
