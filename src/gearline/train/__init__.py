"""Fine-tunes PyTorch modules and ONNX models, in one process or on the ranks of an MPI job. See docs/training.md."""

from gearline.lazy import needs_compiler

with needs_compiler("Training"):
    from gearline.train.callbacks import Checkpoint, Progress, Summary
    from gearline.train.collectives import register_collectives
    from gearline.train.lora import LoRA
    from gearline.train.optimizers import SGD, Adam, AdamW, cosine_schedule
    from gearline.train.trainer import Trainer

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Checkpoint",
    "LoRA",
    "Progress",
    "Summary",
    "Trainer",
    "cosine_schedule",
    "register_collectives",
]
