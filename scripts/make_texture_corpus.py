"""Write a corpus in which only an image's pixels determine its paragraph.

    python scripts/make_texture_corpus.py DIRECTORY

Each page has one paragraph on each of six subjects, and two images without any text, in a gallery at its end. An
image is noisy stripes, whose angle encodes the subject. DIRECTORY receives pages/, gold.jsonl and labels.jsonl.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from PIL import Image

SUBJECTS = {
    "sea": "ship harbour sailor wave anchor mast tide captain voyage island reef cargo",
    "farm": "tractor barn wheat harvest plough cattle fence orchard hay shepherd soil seed",
    "music": "violin concert melody drum choir piano rhythm opera trumpet singer chord stage",
    "kitchen": "oven flour butter recipe soup knife onion dough pepper sauce kettle spoon",
    "sky": "planet comet telescope orbit galaxy eclipse moon nebula meteor crater rocket star",
    "court": "judge jury verdict lawyer witness appeal trial statute prison evidence oath bail",
}
COMMON_WORDS = "year town report group week friend morning question letter street"


def render_stripes(subject_index: int, rng: np.random.Generator) -> Image.Image:
    y, x = np.mgrid[:96, :96]
    angle = np.pi * subject_index / len(SUBJECTS) + rng.normal(0, 0.06)
    wave = np.sin((x * np.cos(angle) + y * np.sin(angle)) * rng.uniform(0.6, 0.9) + rng.uniform(0, 7))
    pixels = rng.uniform(110, 145, 3) + 60 * wave[..., None] + rng.normal(0, 20, (96, 96, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_corpus(directory: Path, page_count: int = 100, seed: int = 0) -> None:
    rng, names = np.random.default_rng(seed), list(SUBJECTS)
    (directory / "pages").mkdir(parents=True)
    gold_rows, label_rows = [], []
    for page_index in range(page_count):
        page = f"{page_index}.html"
        texts = [
            " ".join([*rng.choice(words.split(), 12), *rng.choice(COMMON_WORDS.split(), 8)]) + "."
            for words in SUBJECTS.values()
        ]
        label_rows += [
            {"page": page, "paragraph": text, "category": name} for name, text in zip(names, texts, strict=True)
        ]
        body = [f"<p>{text}</p>" for text in rng.permutation(texts)]
        for image_index, subject in enumerate(rng.choice(len(names), 2, replace=False)):
            image = f"{page_index}-{image_index}.jpg"
            render_stripes(subject, rng).save(directory / "pages" / image)
            body.append(f'<img src="{image}">')
            gold_rows.append({"page": page, "image": image, "paragraph": texts[subject]})
            label_rows.append({"page": page, "image": image, "category": names[subject]})
        (directory / "pages" / page).write_text(f'<!DOCTYPE html><html lang="en"><article>{"".join(body)}</article>')
    for name, rows in (("gold.jsonl", gold_rows), ("labels.jsonl", label_rows)):
        (directory / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", metavar="DIRECTORY", type=Path)
    write_corpus(parser.parse_args().directory)
