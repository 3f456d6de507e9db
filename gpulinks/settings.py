"""Typed settings, loaded from a preset or a TOML file (`--config`) and then from single keys (`--set`)."""

import difflib
import json
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any, Literal, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from gpulinks.errors import SettingsError

KernelName = Literal["colour", "texture", "visterms", "fisher", "covariance"]


class SettingsSection(BaseModel):
    """A TOML table of settings. docs/settings.md is generated from the field defaults and docstrings."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


class InputsSettings(SettingsSection):
    image_column: str = ""
    """The column of a list that holds or names the images. If empty, it is detected."""
    text_column: str = ""
    """The column of a list that holds the captions. If empty, it is detected."""


class PagesSettings(SettingsSection):
    min_side: int = Field(60, ge=1)
    """An image with a shorter side than this many pixels is skipped as `too-small`."""
    max_aspect: float = Field(5.0, ge=1)
    """An image whose long side is more than this many times its short side is skipped as `aspect`."""


class TextSettings(SettingsSection):
    tagger: str = "lexicon"
    """The part-of-speech tagger: `lexicon`, or the name or directory of a spaCy model."""


class VisionSettings(SettingsSection):
    visterms: int = Field(default=500, ge=1)
    """Size of the visterm vocabulary; fewer where the data has fewer distinct regions."""
    exact: bool = False
    """Filter at every pixel instead of at strides."""
    variance: bool = False
    """Describe regions by variances instead of standard deviations."""
    faces: str = "off"
    """Add the number of faces to the visterm histogram: `off`, `yunet`, or a directory containing `yunet_final.pth`."""
    encoder: str = "gabor"
    """The image descriptor for tagging: `gabor`, `resnet18`, or a directory containing its `model.safetensors`."""
    clip: str = "off"
    """A vision-language model for tags, search and links: `off`, an open_clip model's name on the Hugging Face Hub, or
    its directory. It replaces `encoder`, and images are decoded in the workers."""
    decoder: Literal["pillow", "device"] = "pillow"
    """Where plain JPEGs are decoded and resized: in the workers, or in batches on the device (nvJPEG on CUDA)."""


class LinkingSettings(SettingsSection):
    method: Literal["combined", "paper"] = "combined"
    """`combined` weighs text, pixels and layout, and scores a probability; `paper` ranks by equation 2 alone."""
    text_weight: float = Field(0.6, ge=0, le=1)
    """Lambda of equation 2, the weight of text relative to pixels, in the `paper` method and in search by image."""
    direction: Literal["single", "dual"] = "dual"
    """The cross-media measure: from visterms to words (equation 6), or both ways (equation 8)."""
    categories: int = Field(12, ge=1, le=256)
    """Number of categories to find by clustering the text, if no labels are given."""
    one_to_one: bool = False
    """Link each paragraph to at most one image of its page. Unmatched images get no paragraph."""
    candidates: int = Field(3, ge=0, le=16)
    """Number of next-best paragraphs stored for each image."""


class TaggingSettings(SettingsSection):
    text: Literal["linked", "blocks"] = "linked"
    """An image's words, beside its alt text, title, caption, file name and page title. `linked`: the linked paragraph
    and the nearest text blocks, without image credits. `blocks`: the nearest text blocks, unfiltered."""
    kernels: tuple[KernelName, ...] = Field(default=("fisher", "covariance"), min_length=1)
    """The base kernels whose mixture is the similarity of two images. A learned `vision.encoder` adds its own."""
    neighbours: int = Field(default=64, ge=1, le=1024)
    """Number of nearest neighbours that contribute to an image's tags."""
    clusters: int | None = Field(default=None, ge=1)
    """Target number of clusters. If unset, affinity propagation determines it."""
    ranking: Literal["blend", "cluster", "own"] = "blend"
    """`blend`: similar images reweigh an image's own words. `cluster`: one list for a whole cluster. `own`: the image's
    own words alone."""
    walk_steps: int = Field(default=2, ge=0, le=100)
    """Steps of the random walk over the term network; 0 turns it off."""
    restart: float = Field(default=0.8, gt=0, le=1)
    """The fraction of each step's scores that comes from the scores before the walk."""
    tags: int = Field(default=32, ge=1, le=1000)
    """Maximum number of tags stored for an image."""


class RunSettings(SettingsSection):
    fit_images: int = Field(4000, ge=1)
    """Approximate number of images, sampled across the input, that the model is fitted on."""
    batch_images: int = Field(256, ge=1)
    """Batch size on the device, in images. It is halved whenever the device runs out of memory."""
    device_server: bool = False
    """On the CPU too, do the pixel work in one device server, as with a GPU, and not in each worker."""
    timeout: int = Field(30, ge=1, le=86400)
    """Seconds that a worker may spend on one page or image. One that times out twice is skipped."""


class Settings(SettingsSection):
    """All the settings of a run, as `docs/settings.md` lists them. `config=` accepts an instance instead of a file."""

    seed: int = Field(0, ge=0, lt=2**31)
    """Seeds every random choice."""
    inputs: InputsSettings = InputsSettings()
    pages: PagesSettings = PagesSettings()
    text: TextSettings = TextSettings()
    vision: VisionSettings = VisionSettings()
    linking: LinkingSettings = LinkingSettings()
    tagging: TaggingSettings = TaggingSettings()
    run: RunSettings = RunSettings()


Config = str | os.PathLike[str] | Settings | None
Overrides = Iterable[str] | Mapping[str, Any] | None


def load_settings(config: Config = None, overrides: Overrides = None, base: Settings | None = None) -> Settings:
    """Apply `config`, then `overrides` ("KEY=VALUE" strings or a mapping), to `base` or the defaults."""
    if not isinstance(config, str | os.PathLike | Settings | None):
        raise SettingsError(f"config must be a name, a file or a Settings, not {config!r}; pass a mapping as set")
    if not isinstance(overrides, Iterable | None):
        raise SettingsError(f"set must be a mapping or a list of KEY=VALUE, not {overrides!r}")
    values = dict(flatten_tables((base or Settings()).model_dump()))
    if isinstance(config, Settings):
        values.update(flatten_tables(config.model_dump(exclude_unset=True)))
    elif config is not None:
        values.update(flatten_tables(_read_config(os.fspath(config))))
    if isinstance(overrides, Mapping):
        values.update(flatten_tables(overrides))
    elif overrides is not None:
        values.update(map(_parse_override, [overrides] if isinstance(overrides, str) else overrides))
    return _validate_values(values)


def iter_fields(section: type[SettingsSection] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the field of every setting in `section`."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, SettingsSection):
            yield from iter_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def flatten_tables(tables: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tables.items():
        if isinstance(value, Mapping):
            yield from flatten_tables(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def describe_differences(old: Settings, new: Settings) -> dict[str, str]:
    """Map each key whose value differs between `old` and `new` to a phrase that names both values."""
    old_values, new_values = (dict(flatten_tables(settings.model_dump(mode="json"))) for settings in (old, new))
    return {
        key: f"{key} was {json.dumps(value)} and is now {json.dumps(new_values[key])}"
        for key, value in old_values.items()
        if new_values[key] != value
    }


def _read_config(name: str) -> dict[str, Any]:
    files = resources.files("gpulinks_presets").iterdir()
    presets = {file.name.removesuffix(".toml"): file for file in files if file.name.endswith(".toml")}
    file = presets.get(name, Path(name).expanduser())
    if not file.is_file():
        raise SettingsError(f"--config {name} is neither a file nor a preset ({', '.join(sorted(presets))})")
    try:
        return tomllib.loads(file.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise SettingsError(f"{name} is not a TOML file in UTF-8: {error}") from error


def _parse_override(override: str) -> tuple[str, Any]:
    key, separator, text = (part.strip() for part in override.partition("="))
    if not separator:
        raise SettingsError(f"--set {override}: expected KEY=VALUE, as in vision.visterms=200")
    annotation = getattr(dict(iter_fields()).get(key), "annotation", None)
    if get_origin(annotation) is tuple:
        return key, [item.strip(" \"'") for item in text.strip("[]").split(",")]
    try:
        value = json.loads(text)
    except json.JSONDecodeError:
        return key, text
    # A string setting stays a string even if it parses as JSON, such as a directory named 2024.
    return key, text if annotation is str and not isinstance(value, str) else value


def _validate_values(values: dict[str, Any]) -> Settings:
    known_keys = dict(iter_fields())
    tables: dict[str, Any] = {}
    for key, value in values.items():
        if key not in known_keys:
            suggestions = [name for name in known_keys if name.endswith(f".{key}")] or difflib.get_close_matches(
                key, known_keys, 1
            )
            hint = f"did you mean {suggestions[0]}?" if suggestions else "docs/settings.md lists them"
            raise SettingsError(f"there is no setting {key}: {hint}")
        section, _, name = key.rpartition(".")
        (tables.setdefault(section, {}) if section else tables)[name] = value
    try:
        return Settings.model_validate(tables)
    except ValidationError as error:
        first_error = error.errors()[0]
        key = ".".join(map(str, first_error["loc"][:2]))
        setting = f"{key} = {values[key]!r}" if key in values else key
        raise SettingsError(f"invalid setting {setting}: {first_error['msg']}") from error
