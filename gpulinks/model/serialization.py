"""The model directory: the files of the fitted components, and `model.json`. Must not import torch at module level."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import AfterValidator, Field
from upath import UPath

from gpulinks.errors import InputError, OutputError, SettingsError
from gpulinks.io.files import escape_surrogates
from gpulinks.output_directory import (
    MANIFEST_NAME,
    MARKER_NAME,
    MODEL_MANIFEST_NAME,
    VersionedModel,
    find_results_directory,
    reserve_output_directory,
)
from gpulinks.output_files import list_model_files
from gpulinks.settings import Config, Overrides, Settings, describe_differences, load_settings
from gpulinks.staging import STAGING_NAME, discard_staged_files, get_current_directory, publish_staged_files
from gpulinks.storage import Location, get_base_name, list_directory, remove_file, resolve_path, write_bytes

if TYPE_CHECKING:
    from torch import nn

    from gpulinks.vision.faces import FaceDetector

# Key prefixes of the settings that a model's vocabulary and weights depend on.
_FIT_DEPENDENT_SETTINGS = (
    "text.",
    "vision.visterms",
    "vision.exact",
    "vision.variance",
    "vision.faces",
    "vision.encoder",
    "vision.clip",
    "linking.categories",
    "tagging.kernels",
)


class ModelManifest(VersionedModel):
    """The content of `model.json`. The aliases are the stored keys."""

    settings: Settings = Field(alias="settings")
    """A setting that the stored file does not have takes its default."""
    inputs: list[Annotated[str, AfterValidator(escape_surrogates)]] = Field(alias="inputs")
    """The inputs of the fit. Format 2 stores their base names only."""
    input_digests: list[str] = Field(default_factory=list, alias="input_digests")
    """`hash_path` of each input, by which `Model.annotate` recognizes the root directory of a page."""
    plugins: dict[str, str] = Field(alias="plugins")
    """The result of `Plugins.get_identifiers` at fit time."""
    files: tuple[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], ...] = Field(default=(), alias="files")
    """Base names only, so that an untrusted model cannot refer to a path outside its directory."""
    digest: str | None = Field(default=None, alias="digest")
    """SHA-256 of the contents of `files`, in name order; None in an unfinished model of format 1.

    It must not cover `settings`: they gain a default value with every new setting, which would invalidate old models.
    """

    def remove_paths(self) -> Self:
        """Return a copy without the paths of the inputs, because a model is shared with others."""
        if self.input_digests:
            return self
        names, digests = list(map(get_base_name, self.inputs)), list(map(hash_path, self.inputs))
        return self.model_copy(update={"inputs": names, "input_digests": digests})


@dataclass(frozen=True, slots=True)
class SerializedModel:
    """A model's manifest and file contents, in memory."""

    manifest: ModelManifest
    files: dict[str, bytes]

    @classmethod
    def from_files(cls, manifest: ModelManifest, files: dict[str, bytes]) -> Self:
        """Pair `files` with a copy of `manifest` that records their names and digest."""
        digest = hashlib.sha256()
        for name in sorted(files):
            digest.update(files[name])
        return cls(manifest.model_copy(update={"files": tuple(sorted(files)), "digest": digest.hexdigest()}), files)


@dataclass(frozen=True, slots=True)
class Plugins:
    """A caller-supplied face detector and encoder. They cannot be serialized, so a model records identifiers."""

    faces: "FaceDetector | None" = None
    encoder: "nn.Module | None" = None

    def __post_init__(self) -> None:
        if self.faces is not None and not callable(self.faces):
            raise SettingsError(
                f"faces must be a callable, not {self.faces!r}; to select a detector by name, set vision.faces"
            )
        if self.encoder is not None and not hasattr(self.encoder, "state_dict"):
            raise SettingsError(
                f"encoder must be an nn.Module, not {self.encoder!r}; to select an encoder by name, set vision.encoder"
            )

    def __bool__(self) -> bool:
        return self.faces is not None or self.encoder is not None

    def get_identifiers(self) -> dict[str, str]:
        """Return an identifier for each plugin that is set. Keys and values are part of the stored format."""
        identifiers = {}
        if self.faces is not None:
            identifiers["faces"] = getattr(self.faces, "__name__", type(self.faces).__name__)
        if self.encoder is not None:
            identifiers["encoder"] = f"{type(self.encoder).__name__} with weights {_hash_weights(self.encoder)}"
        return identifiers

    def check_identifiers(self, recorded: dict[str, str]) -> None:
        """Raise `SettingsError` unless the plugins match the identifiers that a model `recorded` at fit time."""
        actual = self.get_identifiers()
        for name in ("faces", "encoder"):
            if actual.get(name) != recorded.get(name):
                raise SettingsError(
                    f"the model was fitted with {name}={recorded.get(name)} and is given {name}={actual.get(name)}: "
                    "pass the same object through the Python API"
                )


def hash_path(path: str) -> str:
    return hashlib.sha256(escape_surrogates(path).rstrip("/").encode()).hexdigest()[:16]


def find_model(location: Location) -> tuple[UPath, ModelManifest]:
    """Return the directory and manifest of the model at `location`: a model directory or a run's output directory."""
    directory = find_results_directory(resolve_path(location))
    if (directory / MANIFEST_NAME).is_file() or (directory / "model" / MODEL_MANIFEST_NAME).is_file():
        directory /= "model"
    elif directory.name == "model" and (directory.parent / MARKER_NAME).is_file():
        directory = find_results_directory(directory.parent) / "model"
    directory = get_current_directory(directory, MODEL_MANIFEST_NAME)
    if not (directory / MODEL_MANIFEST_NAME).is_file():
        problem = f"it has no {MODEL_MANIFEST_NAME}" if directory.exists() else "it does not exist"
        raise InputError(f"{directory} is not a model: {problem}")
    manifest = ModelManifest.read(directory / MODEL_MANIFEST_NAME)
    if manifest.digest is None:
        raise InputError(f"the model in {directory} is unfinished: repeat the command that created it")
    if missing := sorted(set(manifest.files) - set(list_directory(directory))):
        raise InputError(f"the model in {directory} is damaged: {missing[0]} is missing")
    return directory, manifest


def contains_model(directory: UPath) -> bool:
    """Return whether `directory` contains a completely written model."""
    if MODEL_MANIFEST_NAME not in list_directory(directory):
        return False
    return ModelManifest.read(directory / MODEL_MANIFEST_NAME).digest is not None


def read_intact_model(directory: UPath) -> SerializedModel | None:
    """Return the model that is directly in `directory`, or None if it is missing, unfinished or damaged."""
    with suppress(InputError, FileNotFoundError):
        return read_verified_files(directory, ModelManifest.read(directory / MODEL_MANIFEST_NAME))
    return None


def read_model(location: Location) -> SerializedModel:
    return read_verified_files(*find_model(location))


def read_verified_files(directory: UPath, manifest: ModelManifest) -> SerializedModel:
    """Read `manifest.files` and verify `manifest.digest`. A corrupt weight would otherwise silently give wrong rows."""
    model = SerializedModel.from_files(manifest, {name: (directory / name).read_bytes() for name in manifest.files})
    if model.manifest.digest != manifest.digest:
        raise InputError(
            f"the model in {directory} is damaged: its files do not match the digest in {MODEL_MANIFEST_NAME}"
        )
    return model


def resolve_settings(manifest: ModelManifest, config: Config, overrides: Overrides) -> Settings:
    """Apply `config` and `overrides` to the model's settings. Raise `SettingsError` for a change that needs a refit."""
    settings = load_settings(config, overrides, manifest.settings)
    for key, difference in describe_differences(manifest.settings, settings).items():
        if key.startswith(_FIT_DEPENDENT_SETTINGS):
            raise SettingsError(f"the model was fitted with other settings: {difference}. Fit a new model to change it")
    return settings


def check_model_target(directory: UPath) -> None:
    """Raise `OutputError` unless `directory` is new, empty or a standalone model."""
    if (directory.parent / MANIFEST_NAME).is_file() and directory.name == "model":
        raise OutputError(f"{directory} belongs to the run in {directory.parent}: choose another directory")
    reserve_output_directory(directory, "model", check_only=True)


def write_model(directory: UPath, model: SerializedModel) -> None:
    """Write `model`. An existing model in `directory` stays readable until it is replaced; other files are kept."""
    check_model_target(directory)
    publish_staged_files(directory, MODEL_MANIFEST_NAME, list_model_files)
    old_model = read_intact_model(directory)
    other_names = set(list_directory(directory)) - old_model.files.keys() if old_model else set()
    if conflicts := sorted(model.files.keys() & other_names):
        raise OutputError(
            f"{directory / conflicts[0]} was not written by gpulinks: move it, or choose another directory"
        )
    reserve_output_directory(directory, "model")
    discard_staged_files(directory, MODEL_MANIFEST_NAME)
    target = directory / STAGING_NAME if old_model else directory
    remove_file(target / MODEL_MANIFEST_NAME)
    for name, content in model.files.items():
        write_bytes(target / name, content)
    model.manifest.remove_paths().write(target / MODEL_MANIFEST_NAME)
    publish_staged_files(directory, MODEL_MANIFEST_NAME, list_model_files)


def _hash_weights(module: "nn.Module") -> str:
    import torch

    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:12]
