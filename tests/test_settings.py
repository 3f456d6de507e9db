import pytest

from gpulinks.errors import SettingsError
from gpulinks.settings import Settings, describe_differences, iter_fields, load_settings
from scripts import settings_page


def test_overrides_take_precedence_over_config_and_defaults():
    settings = load_settings("paper", ["vision.exact=false", "seed = 3"])
    assert (settings.vision.exact, settings.vision.variance, settings.vision.visterms) == (False, True, 500)
    assert settings.seed == 3


@pytest.mark.parametrize("overrides", ["vision.visterms=9", {"vision.visterms": 9}, {"vision": {"visterms": 9}}])
def test_override_formats_are_equivalent(overrides):
    changes = describe_differences(Settings(), load_settings(None, overrides))
    assert changes == {"vision.visterms": "vision.visterms was 500 and is now 9"}


def test_values_are_parsed_by_field_type():
    settings = load_settings(None, ["text.tagger=2024", "vision.exact=True", "tagging.clusters=null"])
    assert (settings.text.tagger, settings.vision.exact, settings.tagging.clusters) == ("2024", True, None)
    for value_text in ('["colour", "texture"]', "colour,texture", "[colour, texture]"):
        assert load_settings(None, [f"tagging.kernels={value_text}"]).tagging.kernels == ("colour", "texture")


def test_settings_instance_overrides_only_explicit_fields():
    settings = load_settings(Settings(seed=4), base=load_settings(None, ["vision.visterms=9"]))
    assert (settings.seed, settings.vision.visterms) == (4, 9)


def test_config_with_bom_and_crlf_is_read(tmp_path):
    (tmp_path / "mine.toml").write_bytes(b"\xef\xbb\xbf[vision]\r\nvisterms = 9\r\n")
    assert load_settings(tmp_path / "mine.toml").vision.visterms == 9


@pytest.mark.parametrize("content", [b"[vision", "seed = 1".encode("utf-16")])
def test_invalid_config_error_names_file(tmp_path, content):
    (tmp_path / "mine.toml").write_bytes(content)
    with pytest.raises(SettingsError, match=r"mine\.toml is not a TOML file"):
        load_settings(tmp_path / "mine.toml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("visterms=3", "did you mean vision.visterms"),
        ("vision=3", "no setting vision"),
        ("vision.visterms", "expected KEY=VALUE"),
        ("vision.visterms=0", "vision.visterms = 0: .*greater than or equal to 1"),
        ("linking.text_weight=NaN", "linking.text_weight"),
        ("seed=-1", "seed"),
    ],
)
def test_invalid_setting_error_names_key(override, message):
    with pytest.raises(SettingsError, match=message):
        load_settings(None, [override])


@pytest.mark.parametrize(("config", "overrides"), [({"seed": 1}, None), (None, 3)])
def test_wrong_argument_type_is_rejected(config, overrides):
    with pytest.raises(SettingsError, match="must be a"):
        load_settings(config, overrides)


def test_settings_page_is_complete_and_current():
    assert [key for key, field in iter_fields() if not field.description] == []
    assert settings_page.PAGE_PATH.read_text("utf-8") == settings_page.render_page(), "run scripts/settings_page.py"
