"""Train a small image-text model on the pairs that a run found.

gpulinks run examples/site -o out
python examples/train.py out
"""

import argparse
import re
import zlib

import torch
from torch import nn
from torch.utils.data import DataLoader

import gpulinks

WORDS, WIDTH, TEMPERATURE = 2**14, 64, 0.1


class TwoTowers(nn.Module):
    """Maps images and texts into one space: region features through a small network, and a bag of hashed words."""

    def __init__(self) -> None:
        super().__init__()
        self.regions = gpulinks.RegionFeatures()
        self.image = nn.Sequential(nn.BatchNorm1d(66), nn.Conv1d(66, 256, 1), nn.ReLU(), nn.Conv1d(256, WIDTH, 1))
        self.text = nn.EmbeddingBag(WORDS, WIDTH)

    def forward(self, images: torch.Tensor, texts: list[str]) -> torch.Tensor:
        """uint8 [B, 3, H, W] and B texts -> the cosine of each image with each text, [B, B]."""
        bags = [[zlib.crc32(word.encode()) % WORDS for word in re.findall(r"\w+", text.lower())] for text in texts]
        words = images.new_tensor([word for bag in bags for word in bag], dtype=torch.int64)
        starts = words.new_tensor([0, *map(len, bags[:-1])]).cumsum(0)
        seen = self.image(self.regions(images).transpose(1, 2)).mean(2)
        return nn.functional.normalize(seen) @ nn.functional.normalize(self.text(words, starts)).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", help="the output folder of a run")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--min-score", type=float, default=0.5, help="leave out links that score less")
    parser.add_argument("--workers", type=int, default=0, help="processes that read images")
    parser.add_argument("--save", metavar="FILE", help="where to write the weights")
    options = parser.parse_args()

    dataset = gpulinks.load(options.out).dataset(min_score=options.min_score, size=160)
    if len(dataset) < 2:
        parser.error(f"only {len(dataset)} links score {options.min_score} or more: try a lower --min-score")
    torch.manual_seed(0)
    loader = DataLoader(dataset, min(64, len(dataset)), shuffle=True, drop_last=True, num_workers=options.workers)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = TwoTowers().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    for epoch in range(1, options.epochs + 1):
        total = 0.0
        for batch in loader:
            texts = [" ".join([text, *tags[:5]]) for text, tags in zip(batch["paragraph"], batch["tags"], strict=True)]
            logits = model(batch["image"].to(device), texts) / TEMPERATURE
            # Each image should pick its own text out of the batch, and each text its own image.
            own = torch.arange(len(texts), device=device)
            loss = (nn.functional.cross_entropy(logits, own) + nn.functional.cross_entropy(logits.T, own)) / 2
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")
    if options.save:
        torch.save(model.state_dict(), options.save)


if __name__ == "__main__":
    main()
