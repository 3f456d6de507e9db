from tests.support.input_fixtures import load_inputs, site  # noqa: F401
