"""Runs a tensor function on a fixed batch shape, as a CUDA graph where that can be captured."""

import logging
from collections.abc import Callable, Mapping

import torch

from gpulinks.model.pixel_requests import ArraySpec

logger = logging.getLogger(__name__)

Tensors = dict[str, torch.Tensor]


class StaticBatch:
    """`function` must treat rows independently, because the padding rows hold earlier inputs. Not thread-safe."""

    def __init__(
        self,
        function: Callable[[Tensors], Tensors],
        input_specs: Mapping[str, ArraySpec],
        row_count: int,
        device: torch.device,
        use_graph: bool,
    ) -> None:
        self.row_count, self._function, self._should_capture = row_count, function, use_graph
        self._inputs = {
            name: torch.zeros(row_count, *spec.shape, dtype=getattr(torch, spec.dtype), device=device)
            for name, spec in input_specs.items()
        }
        self._graph: torch.cuda.CUDAGraph | None = None
        self._graph_outputs: Tensors = {}

    def compute_tensors(self, inputs: Tensors) -> Tensors:
        """Return `row_count` rows of each output. The next call's kernels, on the same stream, overwrite them."""
        for name, tensor in inputs.items():
            self._inputs[name][: len(tensor)].copy_(tensor)
        if self._graph is not None:
            self._graph.replay()
            return self._graph_outputs
        outputs = self._function(self._inputs)
        if self._should_capture:
            self._should_capture = False
            self._capture_graph(outputs)
        return outputs

    def _capture_graph(self, expected: Tensors) -> None:
        """Keep the graph only if it reproduces `expected`, the outputs of an eager call."""
        stream, current_stream = torch.cuda.Stream(), torch.cuda.current_stream()
        try:
            graph = torch.cuda.CUDAGraph()
            stream.wait_stream(current_stream)
            # This block also restores the current stream if the capture fails.
            with torch.cuda.stream(stream):
                # Libraries allocate their workspaces per stream, which a capture does not allow.
                self._function(self._inputs)
                # Other threads may wait for their own events meanwhile.
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    outputs = self._function(self._inputs)
            current_stream.wait_stream(stream)
            graph.replay()
            if not all(torch.equal(outputs[name], tensor) for name, tensor in expected.items()):
                raise RuntimeError("its outputs differ from those of an eager call")
        except RuntimeError as error:
            logger.info("running without a CUDA graph: %s", str(error).partition("\n")[0])
            return
        logger.debug("captured a CUDA graph for %d images", self.row_count)
        self._graph, self._graph_outputs = graph, outputs
