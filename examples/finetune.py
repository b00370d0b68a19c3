"""Fine-tunes MiniLM to tell questions about billing from reports of faults, and writes it to tickets.onnx.

Needs the extra "examples". The first run downloads the model, 90 MB, from the Hugging Face Hub.
"""

import numpy as np
import onnx
import onnx.parser
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

from gearline.train import AdamW, Progress, Trainer, cosine_schedule

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
CLASSES = ["billing", "fault"]
TICKETS = [  # made up for this example; the classes take turns
    "I was charged twice this month.",
    "The app crashes when I open a photo.",
    "Where can I download my invoice?",
    "Uploads stop at ninety per cent.",
    "Please refund the annual plan.",
    "The screen stays black after the update.",
    "My card has expired, how do I change it?",
    "Search gives an error for every word.",
    "Why is my bill higher than last time?",
    "Why does the export button do nothing?",
    "How much does a second seat cost?",
    "How do I stop the editor from freezing?",
]
NEW_TICKETS = ["Why did the price go up?", "Nothing happens when I press save."]
STEPS = 30


def tokenise(sentences: list[str]) -> dict[str, NDArray[np.int64]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
    }


def with_head(model: onnx.ModelProto, classes: int) -> onnx.ModelProto:
    """Replaces the encoder's output by scores: a linear layer on the first token."""
    head = onnx.parser.parse_graph(f"""head () => (float[batch, {classes}] scores) <int64 first = {{0}}> {{
        token = Gather<axis = 1>(last_hidden_state, first)
        scores = Gemm(token, head_weight, head_bias)
    }}""")
    width = model.graph.output[0].type.tensor_type.shape.dim[-1].dim_value
    weight = np.random.default_rng(0).normal(0, 0.02, (width, classes))
    for name, values in (("head_weight", weight), ("head_bias", np.zeros(classes))):
        head.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    del model.graph.output[:]
    for part in ("node", "initializer", "output"):
        getattr(model.graph, part).extend(getattr(head, part))
    return model


def main() -> None:
    model = with_head(onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx")), len(CLASSES))
    optimizer = AdamW(cosine_schedule(1e-4, STEPS, warmup=5))
    trainer = Trainer(model, loss="cross_entropy", optimizer=optimizer, clip_norm=1.0, frozen=["embeddings.*"])
    batch = tokenise(TICKETS) | {"labels": np.arange(len(TICKETS)) % len(CLASSES)}
    trainer.fit([batch] * STEPS, callbacks=[Progress(every=10)])

    scores = trainer.evaluator().run(tokenise(NEW_TICKETS))["scores"]
    for ticket, best in zip(NEW_TICKETS, scores.argmax(1), strict=True):
        print(f"{CLASSES[best]:8} {ticket}")
    trainer.export("tickets.onnx")


if __name__ == "__main__":
    main()
