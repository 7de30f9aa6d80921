"""Writes sample files into a folder: the ONNX package's operator tests, and NumPy's formats."""

import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx.backend.test.case.node import collect_testcases

import onnx
from onnx import numpy_helper


def variants(model: onnx.ModelProto, inputs: Any) -> Iterator[onnx.ModelProto]:
    """The model with its small inputs fixed, and then also with symbolic sizes."""
    graph = model.graph
    for declared, value in list(zip(graph.input, inputs))[::-1]:
        is_small = isinstance(value, (np.ndarray, np.generic)) and value.size <= 8
        if is_small and (value.dtype.kind in "iub" or declared != graph.input[0]):
            graph.initializer.append(numpy_helper.from_array(np.array(value), declared.name))
            graph.input.remove(declared)
    yield model
    for declared in graph.input:
        for size in declared.type.tensor_type.shape.dim:
            size.dim_param = {2: "n", 3: "m"}.get(size.dim_value, f"n{size.dim_value}")
    yield model


def models(folder: Path) -> None:
    for case in collect_testcases():
        if case.model and case.data_sets and "expanded" not in case.name:
            for number, model in enumerate(variants(case.model, case.data_sets[0][0])):
                onnx.save(model, folder / f"{case.name}{number}.onnx")


def tensors(folder: Path) -> None:
    table = np.arange(6).reshape(2, 3)
    for number, code in enumerate(["<f4", ">f8", "<f2", ">i2", "<i8", "u1", "?", "<u8"]):
        array = table.astype(code, order="F" if number % 2 else "C")
        with open(folder / f"{number}.npy", "wb") as file:
            np.lib.format.write_array(file, array, version=(number % 3 + 1, 0))
        save: Any = np.savez_compressed if number % 2 else np.savez
        save(folder / f"{number}.npz", a=array, b=array[0, 0])
        array = array.astype(array.dtype.newbyteorder("="))
        onnx.save_tensor(numpy_helper.from_array(array), folder / f"raw{number}.pb")
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        listed = onnx.helper.make_tensor("t", kind, array.shape, array.flatten())
        onnx.save_tensor(listed, folder / f"listed{number}.pb")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    models(Path(sys.argv[1]))
    tensors(Path(sys.argv[1]))
