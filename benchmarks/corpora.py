"""Generate inputs of any size from a small corpus. All generated pages, texts and images are distinct."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import cycle, product
from pathlib import Path
from urllib.parse import unquote

from joblib import Parallel, delayed
from PIL import Image, ImageOps
from selectolax.lexbor import LexborHTMLParser

_FILES_PER_DIRECTORY = 1000
_ITEMS_PER_TASK = 250
_TILE_SIZE = 128


@dataclass(frozen=True)
class Template:
    html: str
    images: list[Path]
    """The file of each `<img>`."""


def read_templates(directory: Path) -> list[Template]:
    templates = []
    for path in sorted(directory.rglob("*.html")):
        html = path.read_text("utf-8")
        references = [image.attributes.get("src") or "" for image in LexborHTMLParser(html).css("img")]
        files = [path.parent / unquote(address) for address in references]
        if all(file.is_file() for file in files):
            templates.append(Template(html, files))
    if not any(template.images for template in templates):
        raise SystemExit(f"{directory} contains no HTML page whose image files all exist")
    return templates


def make_pages(templates: Sequence[Template], target: Path, image_count: int) -> Path:
    """Pages with the templates' structure, lengths and image sizes, with at least `image_count` images."""
    selected, total = [], 0
    for template in cycle(random.Random(0).sample(templates, len(templates))):
        selected.append(template)
        if (total := total + len(template.images)) >= image_count:
            break
    image_files = [file for template in templates for file in template.images]

    def write_item(index: int, directory: Path, rng: random.Random) -> None:
        tree = LexborHTMLParser(selected[index].html)
        for block in tree.css("title, p, figcaption"):
            for node in [node for node in block.iter(include_text=True) if node.is_text_node]:
                node.replace_with(_perturb_text(node.text(), rng))
        for image_index, (image, file) in enumerate(zip(tree.css("img"), selected[index].images, strict=True)):
            image.attrs["src"] = name = f"{file.stem}_{index}_{image_index}.jpg"
            if alt := image.attributes.get("alt"):
                image.attrs["alt"] = _perturb_text(alt, rng)
            original = _load_image(file)
            blended = Image.blend(
                *(_crop_randomly(source, original.size, rng) for source in (file, rng.choice(image_files))), 0.35
            )
            blended.save(directory / name, quality=75)
        (directory / f"{index}.html").write_text(tree.html or "", "utf-8")

    return _generate_directory(target, len(selected), write_item)


def make_captioned(templates: Sequence[Template], photos: Path, target: Path, count: int, size: Sequence[int]) -> Path:
    """JPEGs of `size` with text files. They are mosaics, as an enlarged photograph decodes unrealistically fast."""
    files = sorted(photos.rglob("*.jpg"))
    captions = [node.text() for template in templates for node in LexborHTMLParser(template.html).css("figcaption")]
    if not (files and captions):
        raise SystemExit(f"captioned images need .jpg files in {photos}, and pages with captions")

    def write_item(index: int, directory: Path, rng: random.Random) -> None:
        mosaic = Image.new("RGB", (size[0], size[1]))
        for corner in product(range(0, size[0], _TILE_SIZE), range(0, size[1], _TILE_SIZE)):
            photo = _load_image(rng.choice(files))
            left, top = (rng.randint(0, max(0, side - _TILE_SIZE)) for side in photo.size)
            mosaic.paste(photo.crop((left, top, left + _TILE_SIZE, top + _TILE_SIZE)), corner)
        mosaic.save(directory / f"{index}.jpg", quality=85)
        (directory / f"{index}.txt").write_text(_perturb_text(_split_sentences(rng.choice(captions))[0], rng), "utf-8")

    return _generate_directory(target, count, write_item)


def _generate_directory(target: Path, count: int, write_item: Callable[[int, Path, random.Random], None]) -> Path:
    """Call `write_item` `count` times, unless `target` is already complete."""

    partial_directory = target.with_name(f"{target.name}.partial")

    def write_items(indexes: range) -> None:
        for index in indexes:
            directory = partial_directory / f"{index // _FILES_PER_DIRECTORY:04d}"
            directory.mkdir(parents=True, exist_ok=True)
            write_item(index, directory, random.Random(index))

    if not target.exists():
        chunks = [range(count)[start : start + _ITEMS_PER_TASK] for start in range(0, count, _ITEMS_PER_TASK)]
        Parallel(n_jobs=-1 if len(chunks) > 1 else 1)(map(delayed(write_items), chunks))
        partial_directory.rename(target)
    return target


@cache
def _load_image(file: Path) -> Image.Image:
    with Image.open(file) as image:
        return image.convert("RGB")


def _crop_randomly(file: Path, size: tuple[int, int], rng: random.Random) -> Image.Image:
    """Return a random crop of the image, mirrored with probability 0.5 and resized to `size`."""
    image, fraction = _load_image(file), rng.uniform(0.6, 0.9)
    left, top = (rng.uniform(0, side * (1 - fraction)) for side in image.size)
    box = left, top, left + image.width * fraction, top + image.height * fraction
    part = image.resize(size, Image.Resampling.BICUBIC, box)
    return ImageOps.mirror(part) if rng.random() < 0.5 else part


def _split_sentences(text: str) -> list[str]:
    return re.split(r"(?<=[.!?])\s+", text.strip())


def _perturb_text(text: str, rng: random.Random) -> str:
    """Shuffle the sentences and insert a synthetic name, so that the vocabulary grows with the corpus."""
    sentences = _split_sentences(text)
    words = " ".join(rng.sample(sentences, len(sentences))).split(" ")
    # A log-uniform rank makes the names' frequencies follow Zipf's law.
    name_rng = random.Random(int(10 ** rng.uniform(2, 6)))
    name = "".join(name_rng.choice("bdfgklmnprstvz") + name_rng.choice("aeiou") for _ in range(4))
    words.insert(rng.randint(0, len(words)), name.title())
    return f" {' '.join(words)} "
