"""Running a model on ONNX Runtime, with one thread and no rewrites."""

from functools import cache
from typing import Any

import onnx
import onnxruntime

from .values import Unfit


@cache
def _options() -> Any:
    onnxruntime.set_default_logger_severity(4)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.log_severity_level = 4
    return options


class Reference:
    """A session. It raises `Unfit` for whatever ONNX Runtime refuses."""

    def __init__(self, model: onnx.ModelProto) -> None:
        data, providers = model.SerializeToString(), ["CPUExecutionProvider"]
        try:
            self._session = onnxruntime.InferenceSession(
                data, _options(), providers, enable_fallback=0
            )
        except Exception as error:
            raise Unfit(str(error)) from error

    def types(self) -> list[str]:
        return [output.type for output in self._session.get_outputs()]

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        # A batch norm that trains overwrites the statistics that it is given.
        feeds = {name: x.copy() for name, x in feeds.items()}
        try:
            return list(self._session.run(None, feeds))
        except Exception as error:
            raise Unfit(str(error)) from error
