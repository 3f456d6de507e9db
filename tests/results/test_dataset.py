import shutil
import tarfile

import pytest
import torch
from PIL import Image
from timm.data.transforms import MaybeToTensor
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import transforms
from torchvision.transforms import v2

import gpulinks
from tests.support.library import write_site


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def results(site, tmp_path_factory):
    """A run on two inputs: a directory, and an archive with one captioned image."""
    directory = tmp_path_factory.mktemp("run")
    with tarfile.open(directory / "pairs.tar", "w") as tar:
        tar.add(site / "img/orchard.png", "7.png")
        tar.add(site / "dog.txt", "7.txt")
    return gpulinks.run([site, directory / "pairs.tar"], directory / "out", workers=0, progress=False)


def test_items_match_rows_and_pixels_from_directory_or_archive(site, results):
    rows, dataset = list(results.images.rows()), gpulinks.load(results.output_directory).dataset()
    assert len(dataset) == len(rows) == 9
    for row_index, (item, row) in enumerate(zip(dataset, rows, strict=True)):
        original = "img/orchard.png" if row["source"].endswith(".tar") else row["image"]
        assert torch.equal(item.pop("image"), gpulinks.read_image(site / original))
        assert item == {
            "paragraph": row["paragraph"] or "",
            "score": row["link_score"] or 0,
            "tags": [tag["term"] for tag in row["tags"]],
            "tag_scores": [tag["score"] for tag in row["tags"]],
            "duplicate_group": row["duplicate_group"],
            "caption": row["caption"] or "",
            "row": row_index,
        }
    assert dataset[-1]["row"] == dataset[torch.tensor(8)]["row"] == 8


def test_min_score_filters_rows(results):
    scores = [row["link_score"] or 0 for row in results.images.rows()]
    min_score = sorted(scores)[-4]
    assert [item["row"] for item in results.dataset(min_score=min_score)] == [
        i for i, s in enumerate(scores) if s >= min_score
    ]
    assert 0 < len(results.dataset(min_score=min_score)) < len(scores)


@pytest.mark.parametrize(
    "steps",
    [
        [v2.Resize((8, 8)), v2.ToDtype(torch.float32, scale=True)],
        [v2.ToImage(), v2.Resize((8, 8)), v2.ToDtype(torch.float32, scale=True)],
        [transforms.Resize((8, 8)), transforms.ConvertImageDtype(torch.float32)],
        [transforms.Resize((8, 8)), lambda image: image.convert("RGB"), transforms.ToTensor()],
        [transforms.Resize((8, 8)), MaybeToTensor()],
        [transforms.ToPILImage(), transforms.Resize((8, 8)), transforms.ToTensor()],
    ],
)
def test_tensor_and_pil_transforms_are_supported(results, steps):
    actual = results.dataset(transform=transforms.Compose(steps))[0]["image"]
    torch.testing.assert_close(actual, results.dataset(size=8)[0]["image"] / 255, atol=0.03, rtol=0)


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_and_distributed_sampler_cover_all_rows(results, start_method):
    dataset, row_indexes = results.dataset(size=16), []
    items = list(dataset)
    for rank in range(2):
        sampler = DistributedSampler(dataset, num_replicas=2, rank=rank)
        workers = {"num_workers": 2, "multiprocessing_context": start_method} if rank else {}
        for batch in DataLoader(dataset, batch_size=2, sampler=sampler, **workers):
            expected_items = [items[row] for row in batch["row"]]
            assert torch.equal(batch["image"], torch.stack([item["image"] for item in expected_items]))
            assert batch["tags"] == [item["tags"] for item in expected_items]
            assert batch["paragraph"] == [item["paragraph"] for item in expected_items]
            row_indexes += batch["row"].tolist()
    assert set(row_indexes) == set(range(9))


def test_batch_round_trips_through_torch_save(results, tmp_path):
    batch = next(iter(DataLoader(results.dataset(size=8), batch_size=3)))
    torch.save(batch, tmp_path / "batch.pt")
    assert torch.load(tmp_path / "batch.pt")["tags"] == batch["tags"]


def test_item_image_retrieves_its_paragraph(site, results):
    item = results.dataset()[0]
    for image in (item["image"], Image.open(site / "img/volcano.jpg")):
        assert results.search_image(image, top=1)[0].paragraph == item["paragraph"]


def test_missing_image_error_names_the_file(site, tmp_path):
    site_copy = shutil.copytree(site, tmp_path / "site")
    dataset = gpulinks.run(site_copy, tmp_path / "out", workers=0, progress=False).dataset()
    (site_copy / "img/glacier.jpg").unlink()
    with pytest.raises(gpulinks.InputError, match=r"img/glacier\.jpg can no longer be read"):
        list(dataset)
    with pytest.raises(gpulinks.InputError, match=r"img/glacier\.jpg can no longer be read"):
        list(DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork"))


@pytest.mark.parametrize("options", [{"min_score": 50}, {"min_score": "high"}, {"size": 0}, {"transform": "resize"}])
def test_invalid_options_raise_at_construction(results, options):
    with pytest.raises(gpulinks.SettingsError):
        results.dataset(**options)


@pytest.mark.parametrize("cache_bytes", [0, 1])
def test_uncached_rows_equal_cached_rows(results, monkeypatch, cache_bytes):
    def read_items():
        return [item | {"image": item["image"].tolist()} for item in results.dataset(size=4).__getitems__([8, 0, 3, 8])]

    expected = read_items()
    monkeypatch.setattr("gpulinks.results.dataset._MAX_CACHE_BYTES", cache_bytes)
    assert read_items() == expected
