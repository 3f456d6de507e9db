import gpulinks
from gpulinks.settings import load_settings

MODEL_NAME = load_settings("clip").vision.clip
PARAGRAPHS = {
    "cat": "A tabby cat with green eyes and long whiskers looks at the camera, as it does on most days of the week.",
    "coffee": "A cup of espresso stands on a red saucer with a spoon, on the wooden table that we bought last year.",
    "rocket": "The rocket stands on its launch pad at dusk, between the towers, on the evening before it lifts off.",
    "astronaut": "The astronaut poses in her orange space suit beside the flag for the official portrait of the crew.",
    **{
        topic: f"This part of the annual report explains how {topic} changed during the year, and what may follow."
        for topic in ("taxes", "wages", "exports", "pensions", "rents", "tariffs", "savings", "debts")
    },
}


def run_clip(inputs, output_directory, set=(), **arguments):
    defaults = {"config": "clip", "workers": 0, "progress": False, "set": ["vision.visterms=16", *set]}
    return gpulinks.run(inputs, output_directory, **defaults | arguments)
