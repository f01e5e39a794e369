"""Recognizing a file by its first bytes, to tell someone what it is when they have taken it for a model."""

import re

from cinn_ray.frontends.model_file import Data

_START_BYTES = 512
_EXPORT = "Export the model to ONNX or with torch.export.save, and give that file."
# The first pattern that matches the start of a file gives what it is, and what to do.
_KINDS = {
    rb"....ORTM": "in onnxruntime's own .ort format. Give the .onnx file that it was converted from.",
    rb"....\0\0\0\0\{[\"} ]": "a safetensors file, which has weights but no graph. If transformers saved it, give its "
    "folder. Otherwise export the model to ONNX or with torch.export.save, and give that file.",
    rb'\s*\{.*"(architectures|model_type)"\s*:': "the config of a model of transformers. Give its folder.",
    rb"GGUF": f"a GGUF file, which has weights but no graph. {_EXPORT}",
    rb"....TFL3": "a TensorFlow Lite model. Convert it to ONNX, as with tf2onnx.",
    rb"....ET\d\d": f"an ExecuTorch program. {_EXPORT}",
    rb"[fp]trt": "a TensorRT engine. Give the .onnx file that it was built from.",
    rb"\x89HDF": "an HDF5 file, such as Keras saves. Convert the model to ONNX, as with tf2onnx.",
    rb"PK\x03\x04.{26}[ -~]*/data\.pkl": f"a PyTorch checkpoint or TorchScript file. {_EXPORT}",
    rb"PK\x03\x04.{26}[ -~]*/(data/|models/|archive_format)": "a zip archive, perhaps from torch.export.save or "
    "torch.jit.save. A file from the first must have a name that ends in .pt2.",
    rb"PK\x03\x04.{26}[ -~]*\.npy|\x93NUMPY": "a file of numpy arrays. Give it as the inputs, beside the model's file.",
    rb"PK\x03\x04|\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh\d|.{257}ustar": "an archive or a compressed file. Unpack it, "
    "and give the model's file.",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as a checkpoint. {_EXPORT}",
    rb"SQLite format 3": "a SQLite database. Give it as the database, beside the model's file.",
    rb"(?i)\s*<(!doctype html|html)": "a web page. Download the model's file itself, and not the page that shows it.",
    rb"\s*<\?xml.*<net ": "an OpenVINO model. Give the .onnx file that it was converted from.",
    rb'\s*(<\s*ir_version|ir_version|\{\s*"ir_?[vV]ersion")': "an ONNX graph as text. Save it in binary, as "
    "with onnx.save(onnx.load(path), 'model.onnx').",
}


def is_text(data: Data) -> bool:
    return not re.search(rb"[\0-\x08\x0e-\x1f]", bytes(data[:_START_BYTES]))


def describe_other_file(data: Data) -> str:
    """Say what a file that failed to read as a model is and what to do, or return "" if that is unknown."""
    start = bytes(data[:_START_BYTES])
    return next((f"It is {kind}" for pattern, kind in _KINDS.items() if re.match(pattern, start, re.DOTALL)), "")
