"""The new locations of inputs that have moved since a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias

from gpulinks.errors import InputError, SettingsError
from gpulinks.io.files import get_absolute_path, unescape_surrogates
from gpulinks.io.locator import Locator
from gpulinks.storage import Location, get_base_name, resolve_path

MovedInputs: TypeAlias = Location | Sequence[Location] | Mapping[Location, Location]


@dataclass(frozen=True)
class Relocation:
    new_paths: dict[str, str] = field(default_factory=dict)
    """By old absolute path: each moved input, and the parent of each moved file, which may hold its images."""
    file_inputs: frozenset[str] = frozenset()
    """The old paths of the moved inputs that are files."""

    @classmethod
    def from_inputs(cls, stored_inputs: Sequence[str], inputs: MovedInputs) -> Self:
        """`stored_inputs` is `Manifest.inputs`. See `gpulinks.load` for `inputs`."""
        old_paths = list(map(unescape_surrogates, stored_inputs))
        if isinstance(inputs, Mapping):
            new_paths = {get_absolute_path(old): _get_existing_path(new) for old, new in inputs.items()}
            if unknown := new_paths.keys() - old_paths:
                raise SettingsError(f"{min(unknown)} is not an input of the run, whose first input is {old_paths[0]}")
        else:
            locations = inputs if isinstance(inputs, Sequence) and not isinstance(inputs, str) else [inputs]
            new_paths = _match_paths(old_paths, list(map(_get_existing_path, locations)))
        files = frozenset(old for old, new in new_paths.items() if not resolve_path(new).is_dir())
        parents = {old.rpartition("/")[0]: new_paths[old].rpartition("/")[0] for old in sorted(files)}
        return cls(parents | {old: old for old in old_paths} | new_paths, files)

    def relocate_image(self, source: str, locator: Locator) -> tuple[str, Locator]:
        """Return the current equivalents of a row's `source` and `locator`."""
        if not self.new_paths:
            return source, locator
        new_source, (name, slash, member) = self._relocate_path(source), locator.path.partition("/")
        sibling = f"{source.rpartition('/')[0]}/{name}"
        if source in self.file_inputs and sibling in self.file_inputs:
            return new_source, locator._replace(path=self.new_paths[sibling] + slash + member)
        return new_source, locator._replace(path=self._relocate_path(locator.path))

    def _relocate_path(self, path: str) -> str:
        """Replace the longest prefix of `path` that is a key of `new_paths`."""
        prefix = path
        while prefix and prefix not in self.new_paths:
            prefix = prefix.rpartition("/")[0]
        return self.new_paths[prefix] + path.removeprefix(prefix) if prefix else path


def _get_existing_path(location: Location) -> str:
    if not resolve_path(location).exists():
        raise InputError(f"{location} does not exist")
    return get_absolute_path(location)


def _match_paths(old_paths: list[str], new_paths: list[str]) -> dict[str, str]:
    """Match by base name if possible, else by order, else treat a single directory as the new parent of all inputs."""
    by_name = {get_base_name(path): path for path in old_paths}
    new_names, has_unique_names = set(map(get_base_name, new_paths)), len(by_name) == len(old_paths)
    if has_unique_names and len(new_names) == len(new_paths) and new_names <= by_name.keys():
        return {by_name[get_base_name(path)]: path for path in new_paths}
    if len(new_paths) == 1 and has_unique_names:
        children = {old: f"{new_paths[0]}/{name}" for name, old in by_name.items()}
        existing = {old: new for old, new in children.items() if resolve_path(new).exists()}
        # The new location of a single directory may itself have a subdirectory with the old name.
        if existing and (len(old_paths) > 1 or resolve_path(children[old_paths[0]]).is_file()):
            return existing
    if len(new_paths) == len(old_paths):
        return dict(zip(old_paths, new_paths, strict=True))
    raise SettingsError(
        f"the run has {len(old_paths)} inputs, and the {len(new_paths)} given do not have their names: "
        "give one path for each, in the order of run.json, or the directory that now contains them"
    )
