"""The items of the torch data sets: a row's texts, and its pixels decoded from the run's input."""

from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from gpulinks.errors import InputError, SettingsError, UnusableError
from gpulinks.io.image_decode import EncodedImage
from gpulinks.results.originals import ORIGINAL_COLUMNS, OriginalReader, StoredImage, describe_read_error
from gpulinks.vision.decode import check_image_size

ITEM_COLUMNS = [*ORIGINAL_COLUMNS, "paragraph", "caption", "link_score", "tags", "duplicate_group"]


class TagList(list[Any]):
    """A value for each tag of an image, by descending score. The length varies, so a batch has one list per image."""


# The documented extension point of `default_collate`, which would otherwise transpose the lists.
default_collate_fn_map[TagList] = lambda batch, **_: list(map(list, batch))


class DatasetItem(TypedDict):
    image: Any
    """uint8 [3, H, W], or the output of `transform`."""
    paragraph: str
    """Empty if the image has no link."""
    score: float
    """`link_score`; 0 if the image has no link."""
    tags: TagList
    tag_scores: TagList
    caption: str
    duplicate_group: int
    """-1 in format 1 results, because `DataLoader` cannot collate None."""
    row: int
    """Row index in `results.images`, which has the other columns."""


class ItemBuilder:
    """Both methods raise `InputError`: `DataLoader` re-raises a type only if its constructor takes just a message.

    `size` resizes to a square during decoding, which is faster than a transform. `transform` receives a uint8
    [3, H, W] tensor, or a PIL image if it has a step that requires one, such as torchvision's `ToTensor`.
    """

    def __init__(self, originals: OriginalReader, transform: Callable[..., Any] | None, size: int | None) -> None:
        check_image_size(size)
        if transform is not None and not callable(transform):
            raise SettingsError(f"transform must be callable, got {type(transform).__name__}")
        self._originals, self._transform, self._size = originals, transform, size
        self._requires_pil_input = _requires_pil_input(transform)

    def read_file(self, row: dict[str, Any]) -> StoredImage:
        try:
            return self._originals.read_stored_image(row)
        except UnusableError as error:
            raise InputError(str(error)) from error

    def build_item(self, row_index: int, row: dict[str, Any], file: StoredImage) -> DatasetItem:
        image: Any
        try:
            if self._requires_pil_input:
                image = EncodedImage(*file).decode_rgb(self._size)
            else:
                image = torch.from_numpy(EncodedImage(*file).decode_pixels(self._size))
        except UnusableError as error:
            raise InputError(str(describe_read_error(error, row))) from error
        return DatasetItem(
            image=image if self._transform is None else self._transform(image),
            paragraph=row["paragraph"] or "",
            score=row["link_score"] or 0.0,
            tags=TagList([tag["term"] for tag in row["tags"]]),
            tag_scores=TagList([tag["score"] for tag in row["tags"]]),
            caption=row["caption"] or "",
            duplicate_group=-1 if row["duplicate_group"] is None else row["duplicate_group"],
            row=row_index,
        )


def _requires_pil_input(transform: object) -> bool:
    """Return whether the first step of `transform` that converts between PIL and tensors takes a PIL image."""
    conversions = (name for name in _list_step_classes(transform) if name in ("ToTensor", "PILToTensor", "ToPILImage"))
    return next(conversions, "ToPILImage") != "ToPILImage"


def _list_step_classes(transform: object) -> list[str]:
    """Return the class names of all steps, with base classes: timm and OpenCLIP each define their own `ToTensor`."""
    steps = getattr(transform, "transforms", ())
    return [
        *(base.__name__ for base in type(transform).__mro__),
        *(name for step in steps for name in _list_step_classes(step)),
    ]
