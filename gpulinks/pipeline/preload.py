"""What the workers of a large run inherit from their fork server."""

from importlib import import_module

from gpulinks.io.image_decode import IMAGE_SIZE, enable_compiled_resize
from gpulinks.settings import Settings
from gpulinks.text.analyzer import Analyzer

MAX_MAIN_PROCESS_IMAGES = 4000
"""The main process links, tags or indexes this many images in less time than a fork server takes to import torch."""
_TEXT = "A heron stands in the river."


def warm_up_worker(settings: Settings) -> None:
    """Import the stages, and load the word tables and the compiled kernels."""
    import numpy as np
    import torch
    from scipy.sparse import csr_array

    from gpulinks.tagging.products import run_random_walk, select_top_k
    from gpulinks_kernels.gabor import region_features

    for name in ("gpulinks.pipeline.runner", "gpulinks.linking.retrieval"):
        import_module(name)
    if settings.vision.clip != "off":
        import_module("open_clip")
    analyzer = Analyzer(settings.text)
    analyzer.extract_link_terms([_TEXT])
    analyzer.extract_tag_terms([_TEXT])
    enable_compiled_resize()
    pixels = torch.zeros(1, 3, IMAGE_SIZE, IMAGE_SIZE, dtype=torch.uint8)
    region_features(pixels, exact=settings.vision.exact, variance=settings.vision.variance)
    scores = csr_array(np.eye(2, dtype=np.float32))
    run_random_walk(select_top_k(scores, 1), scores, settings.tagging.restart, 1, 1)
