"""safetensors files as NumPy arrays, and the JSON files that go with them."""

import importlib
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from paddle import Tensor

from paddle_moe._paddle.tensors import dtype_name, host_bytes, to_numpy


def optional(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'This needs {error.name}. In the source folder, run: pip install ".[models]"'
        ) from error


def dtype_of(tensor: Tensor) -> np.dtype[Any]:
    optional("ml_dtypes")  # teaches NumPy bfloat16
    return np.dtype(dtype_name(tensor))


def to_array(tensor: Tensor) -> NDArray[Any]:
    return to_numpy(tensor).view(dtype_of(tensor))


def view(tensor: Tensor) -> NDArray[Any]:
    """An array as `to_array` gives, but of the tensor's own memory where that can be."""
    memory = host_bytes(tensor)
    if memory is None:
        return to_array(tensor)
    return memory.view(dtype_of(tensor)).reshape(tuple(tensor.shape))


def for_paddle(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(np.uint16) if array.dtype.name == "bfloat16" else array


def assign(tensor: Tensor, array: NDArray[Any]) -> None:
    array = array.astype(dtype_of(tensor), copy=False)
    if host_bytes(tensor) is None:
        tensor.set_value(for_paddle(array))
    else:
        np.copyto(view(tensor), array)


def write(path: Path, arrays: dict[str, NDArray[Any]], **metadata: str) -> None:
    """The file is on the disk when this returns."""
    library = optional("safetensors.numpy")
    packed = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    path.touch()
    mode = path.stat().st_mode  # as the umask has it, where safetensors takes 0600
    try:
        library.save_file(packed, path, metadata={"format": "pt"} | metadata)  # for transformers
    except optional("safetensors").SafetensorError as error:
        path.unlink()
        raise OSError(f"Could not write {path}: {error}") from error
    path.chmod(mode)
    flush(path)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_content(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(
            f"{path} is a Git LFS pointer, and not the file itself. Run 'git lfs pull' in its "
            "folder, or load the model by its name on the hub."
        )


def read_json(path: Path) -> dict[str, Any]:
    require_content(path, text := path.read_bytes())
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, where a JSON object belongs.")
    return content


def write_json(path: Path, content: dict[str, Any], compact: bool = False) -> None:
    text = json.dumps(content, indent=None if compact else 1, ensure_ascii=False) + "\n"
    write_bytes(path, text.encode(errors="backslashreplace"))  # for lone surrogates


def write_bytes(path: Path, content: bytes) -> None:
    path.write_bytes(content)
    flush(path)
