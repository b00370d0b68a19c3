"""Ordinary programs of Hugging Face Optimum and sentence-transformers, which know nothing of Gearline.

    python optimum_jobs.py export JOB FOLDER       # once for each job
    python optimum_jobs.py run JOB FOLDER RESULT   # saves the job's result, then times one call for each line it reads

benchmarks/packages.py starts them, on ONNX Runtime and on the stand-in.
"""

import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

# For each job, its model and the task that it is exported for.
MODELS = {
    "feature-extraction": ("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction"),
    "classification": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification"),
    "causal-lm": ("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "t5": ("google-t5/t5-small", "text2text-generation-with-past"),
    "whisper": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
    "sentence-transformers": ("sentence-transformers/all-MiniLM-L6-v2", None),
}
TEXTS = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()
GREEDY = {"do_sample": False, "num_beams": 1, "min_new_tokens": 32, "max_new_tokens": 32}


def export(job: str, folder: str) -> None:
    repository, task = MODELS[job]
    if task is None:
        from sentence_transformers import SentenceTransformer

        SentenceTransformer(repository, backend="onnx", model_kwargs={"export": True}).save_pretrained(folder)
    else:
        from optimum.exporters.onnx import main_export

        main_export(repository, folder, task=task, do_validation=False, library_name="transformers")


def prepare(job: str, folder: str) -> Callable[[], np.ndarray]:
    """A function that does the job, from texts or samples to an array."""
    if job == "sentence-transformers":
        from sentence_transformers import SentenceTransformer

        embedder = SentenceTransformer(folder, backend="onnx")
        return lambda: embedder.encode(TEXTS, batch_size=8)

    from optimum import onnxruntime as optimum
    from transformers import AutoProcessor, AutoTokenizer

    if job == "whisper":
        processor, model = (
            AutoProcessor.from_pretrained(folder),
            optimum.ORTModelForSpeechSeq2Seq.from_pretrained(folder),
        )
        seconds = np.arange(5 * 16000) / 16000
        sound = np.sin(2 * np.pi * 220 * seconds * (1 + seconds)).astype(np.float32)
        features = processor(sound, sampling_rate=16000, return_tensors="pt")
        return lambda: model.generate(**features, language="en", task="transcribe", **GREEDY).numpy()

    tokenizer = AutoTokenizer.from_pretrained(folder)

    def tokens(texts: list[str]) -> Mapping[str, object]:
        return tokenizer(texts, padding=len(texts) > 1, return_tensors="pt")

    if job == "feature-extraction":
        model = optimum.ORTModelForFeatureExtraction.from_pretrained(folder)
        return lambda: model(**tokens(TEXTS[:8])).last_hidden_state.numpy()
    if job == "classification":
        model = optimum.ORTModelForSequenceClassification.from_pretrained(folder)
        return lambda: model(**tokens(TEXTS[:8])).logits.numpy()
    if job == "causal-lm":
        model = optimum.ORTModelForCausalLM.from_pretrained(folder)
        return lambda: model.generate(**tokens(TEXTS[:1]), **GREEDY).numpy()
    model = optimum.ORTModelForSeq2SeqLM.from_pretrained(folder)
    return lambda: model.generate(**tokens([f"translate English to German: {TEXTS[0]}"]), **GREEDY).numpy()


def run(job: str, folder: str, result: str) -> None:
    call = prepare(job, folder)
    np.save(result, call())
    print("ready", flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        call()
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    {"export": export, "run": run}[sys.argv[1]](*sys.argv[2:])
