"""Classifies photos with ResNet-50, straight from their uint8 pixels.

    python examples/classify.py photo.jpg

Needs the extras "examples" and "torch". The first run downloads the model, 100 MB, from the Hugging Face Hub.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import PIL.Image
import PIL.ImageOps
from huggingface_hub import hf_hub_download

import gearline

REPOSITORY = "microsoft/resnet-50"
KEPT = 0.875  # of the shorter side, as when the model was evaluated
PHOTO = gearline.Image(
    size=("height", "width"),
    antialias=True,
    scale=1 / 255,
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    per_run=["crop"],
)


def read_photo(path: Path) -> np.ndarray:
    photo = PIL.ImageOps.exif_transpose(PIL.Image.open(path))
    if photo.mode.startswith("I;16"):  # Pillow would clip these values, not scale them
        photo = PIL.Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    return np.asarray(photo.convert("RGB"))


def central_square(height: int, width: int) -> list[int]:
    side = round(min(height, width) * KEPT)
    return [(height - side) // 2, (width - side) // 2, side, side]


def from_pytorch() -> gearline.Model:
    import torch
    from transformers import ResNetForImageClassification

    module = ResNetForImageClassification.from_pretrained(REPOSITORY, use_safetensors=True)
    example = {"pixel_values": torch.zeros(1, 3, 224, 224)}
    return gearline.compile(module, example_inputs=example, preprocess={"pixel_values": PHOTO})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--model", help="ResNet-50 as ONNX, with the input pixel_values, in place of PyTorch's")
    args = parser.parse_args()
    try:
        photos = [read_photo(path) for path in args.photos]
        model = gearline.compile(args.model, preprocess={"pixel_values": PHOTO}) if args.model else from_pytorch()
    except (OSError, gearline.Error) as error:
        parser.error(f"{error} See --help.")
    labels = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())["id2label"]

    for path, pixels in zip(args.photos, photos, strict=True):
        feeds = {"pixel_values": pixels[None], "pixel_values.crop": [central_square(*pixels.shape[:2])]}
        (logits,) = model.run(feeds)[model.outputs[0].name]
        odds = np.exp(logits - logits.max())
        print(path)
        for best in np.argsort(-odds)[:3]:
            print(f"  {odds[best] / odds.sum():6.1%}  {labels[str(best)]}")


if __name__ == "__main__":
    main()
