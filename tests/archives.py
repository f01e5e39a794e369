"""The parts of a .pt2 file that we read ourselves, made without PyTorch."""

import json
import zipfile

import numpy as np

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)


def archive_members():
    def numbers(*values):
        return [{"as_int": value} for value in values]

    meta = {"dtype": 7, "sizes": numbers(2, 3), "strides": numbers(3, 1), "storage_offset": {"as_int": 0}}
    documents = {
        "m/models/model.json": {"graph_module": {"graph": {"nodes": [{"target": "a"}, {"target": "b"}]}}},
        "m/data/weights/model_weights_config.json": {
            "config": {"w": {"path_name": "weight_0", "use_pickle": False, "tensor_meta": meta}}
        },
        "m/data/constants/model_constants_config.json": {"config": {}},
    }
    members = {name: json.dumps(document).encode() for name, document in documents.items()}
    return members | {"m/data/weights/weight_0": WEIGHT.tobytes()}


def write_zip(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)  # With a fixed date, so the bytes never change.
