"""Compare gpulinks with CLIP ViT-B/32 plus linear assignment, mmc4's linking method, on a sample of the same pages.

    python -m benchmarks.clip_linking CORPUS [--pages 40]

CORPUS contains pages/ and gold.jsonl. CLIP does not use layout, so gpulinks is also evaluated with all images moved to
a gallery. The throughput of gpulinks is that of a complete run on all pages, including tagging.
"""

import argparse
import random
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment
from torch import Tensor

import gpulinks
from benchmarks.harness import Timing, measure_seconds
from benchmarks.records import PROJECT_NAME, RESULTS_PATH, BenchmarkRow, record_results
from gpulinks.evaluate.ground_truth import read_link_ground_truth
from gpulinks.evaluate.link_dataset import (
    LabeledPages,
    check_predictions,
    collate_pages,
    list_images,
    load_labeled_pages,
    move_images_to_gallery,
)
from gpulinks.linking.linker import Linker
from gpulinks.model.serialization import Plugins
from gpulinks.pages.loading import load_page
from gpulinks.pages.page import LoadedPage
from gpulinks.pipeline.arguments import RunArguments
from gpulinks.readers.api import open_html_document
from gpulinks.settings import Settings

MODEL_NAME = "hf-hub:timm/vit_base_patch32_clip_224.openai"


class ClipLinker:
    """Compares images with whole paragraphs, truncated to CLIP's 77 tokens. mmc4 uses sentences and a larger model."""

    def __init__(self, device: str = "cpu") -> None:
        import open_clip

        model, self._transform = open_clip.create_model_from_pretrained(MODEL_NAME, device=device)
        self._model, self._tokenizer, self._device = model.eval(), open_clip.get_tokenizer(MODEL_NAME), device

    def link_page(self, path: Path, root: Path | None = None) -> dict[str, str]:
        """Parse the page at `path`, decode its images, and map each image name to a paragraph by pixels alone."""
        page = _load_linkable_page(path, root)
        if page is None:
            return {}
        indexes = _assign_paragraphs(self.compute_similarities(page, root or path.parent)[0])
        return {image.name: page.page.paragraphs[index] for image, index in zip(page.images, indexes, strict=True)}

    @torch.inference_mode()
    def compute_similarities(self, page: LoadedPage, root: Path, use_captions: bool = False) -> list[Tensor]:
        """Return float32 [images, paragraphs] for pixels and, with `use_captions`, for pixels plus descriptions."""
        pixels = torch.stack([self._transform(Image.open(root / image.name)) for image in page.images])
        paragraphs = self._encode_texts(page.page.paragraphs)
        pixel_scores = self._model.encode_image(pixels.to(self._device), normalize=True) @ paragraphs.T
        if not use_captions:
            return [pixel_scores]
        texts = [image.markup.caption or image.markup.alt or "" for image in page.images]
        has_text = torch.tensor([bool(text) for text in texts], device=self._device)[:, None]
        return [pixel_scores, pixel_scores + has_text * (self._encode_texts(texts) @ paragraphs.T)]

    def _encode_texts(self, texts: list[str]) -> Tensor:
        return self._model.encode_text(self._tokenizer(texts).to(self._device), normalize=True)


def _load_linkable_page(path: Path, root: Path | None) -> LoadedPage | None:
    page, _ = load_page(open_html_document(path, root), Settings())
    return page if page and page.images and page.page.paragraphs else None


def _assign_paragraphs(similarities: Tensor) -> list[int]:
    """Assign images to paragraphs one-to-one. As in mmc4, each unassigned image gets its highest-scoring paragraph."""
    scores = similarities.cpu().numpy()
    indexes = scores.argmax(1)
    rows, columns = linear_sum_assignment(scores, maximize=True)
    indexes[rows] = columns
    return indexes.tolist()


def _compute_precision(pages: LabeledPages, predicted_indexes: Sequence[int]) -> float:
    return float(check_predictions(pages, predicted_indexes).mean())


def _evaluate_gpulinks(pages: LabeledPages, sample: LabeledPages, device: str) -> float:
    linker = Linker.fit([collate_pages(pages)], Settings(), torch.device(device))
    return _compute_precision(sample, linker.link_images(*collate_pages(sample)).paragraph_index.tolist())


def _measure_preset(case: str, paths: Sequence[Path], root: Path, device: str) -> BenchmarkRow:
    """Time linking and tagging with a loaded model, as `ClipLinker` is timed. The model is fitted on other pages."""
    with tempfile.TemporaryDirectory() as directory:
        other_paths = sorted(set(root.rglob("*.html")) - set(paths))[:3] or paths[:1]
        model = gpulinks.fit(other_paths, directory, config="clip", device=device, progress=False)
    rows: list[object] = []
    seconds = measure_seconds(lambda: rows.extend(model.annotate(paths, root)))
    return BenchmarkRow(case, f"{PROJECT_NAME} --config clip", Timing.from_samples([seconds]), len(rows), "images")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", metavar="CORPUS", type=Path)
    parser.add_argument("--pages", type=int, default=40, help="the number of pages sampled for CLIP")
    parser.add_argument("--preset", action="store_true", help="also time `--config clip` on the sampled pages")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--save", action="store_true", help=f"write the rows to {RESULTS_PATH.name}")
    options = parser.parse_args(arguments)
    root, device = options.corpus / "pages", options.device

    run_arguments = RunArguments(root, ".", None, None, None, None, device, None, Plugins())
    ground_truth = read_link_ground_truth(options.corpus / "gold.jsonl")
    pages = load_labeled_pages(run_arguments, ground_truth, show_progress=False)
    usable_pages = sorted(
        (page for page in pages if any(image.gold_indexes for image in page.images)), key=lambda page: str(page.name)
    )
    sample = random.Random(0).sample(usable_pages, min(options.pages, len(usable_pages)))
    paths = [root / str(page.name) for page in sample]

    clip = ClipLinker(device)
    clip.link_page(paths[0], root)
    links: list[list[list[int]]] = []

    def link_sample() -> None:
        for page in filter(None, (_load_linkable_page(path, root) for path in paths)):
            similarities = clip.compute_similarities(page, root, use_captions=True)
            links.append([_assign_paragraphs(scores) for scores in similarities])

    clip_seconds = measure_seconds(link_sample)
    pixel_links, caption_links = ([index for page in method for index in page] for method in zip(*links, strict=True))
    with tempfile.TemporaryDirectory() as directory:
        run_seconds = measure_seconds(lambda: gpulinks.run(root, Path(directory, "out"), device=device, progress=False))

    case = f"linking {len(pixel_links)} images of {options.corpus.name}"
    metrics = {
        "precision": _evaluate_gpulinks(pages, sample, device),
        "without layout": _evaluate_gpulinks(move_images_to_gallery(pages), move_images_to_gallery(sample), device),
    }
    clip_metrics = dict.fromkeys(metrics, _compute_precision(sample, caption_links))
    clip_metrics["without captions"] = _compute_precision(sample, pixel_links)
    timing, clip_timing = Timing.from_samples([run_seconds]), Timing.from_samples([clip_seconds])
    rows = [
        BenchmarkRow(case, PROJECT_NAME, timing, len(list_images(pages)), "images", figures=metrics),
        BenchmarkRow(case, "CLIP ViT-B/32", clip_timing, len(pixel_links), "images", figures=clip_metrics),
    ]
    if options.preset:
        rows.append(_measure_preset(case, paths, root, device))
    record_results(f"CLIP linking, {options.corpus.name}", rows, device, RESULTS_PATH if options.save else None)


if __name__ == "__main__":
    main()
