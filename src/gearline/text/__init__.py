"""Text models, from a Hub repository or a folder: texts in; vectors, scores or texts out. Needs the extra "text"."""

from __future__ import annotations

from gearline.lazy import needs_extra

with needs_extra("text"):
    from gearline.text.answers import Completion
    from gearline.text.embedder import Embedder
    from gearline.text.generator import Generator
    from gearline.text.reranker import Reranker

__all__ = ["Completion", "Embedder", "Generator", "Reranker"]
