"""Checks, on the robot, that its onnxruntime computes what the agent did. It needs no torch.

python check_runtime.py agent.onnx
"""

import json
import sys

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
description = json.loads(session.get_modelmeta().custom_metadata_map["torchnorm.json"])
if "check" not in description:
    sys.exit("This file holds no observations. Export it with observations=.")
check, size = description["check"], description["batch_size"]
rows = np.arange(len(check["inputs"][0]))


def turned(x):  # Isaac Lab's layout has a state as (layers, batch, size)
    return x.swapaxes(0, 1) if description.get("like") and x.ndim == 3 else x


for start in rows[:: size or len(rows)]:
    batch = np.resize(rows[start:], size or len(rows))
    feed = {
        entry["name"]: turned(np.array(check["inputs"][i], entry["dtype"])[batch])
        for i, entry in enumerate(description["inputs"])
    }
    for i, actual in enumerate(session.run(None, feed)):
        expected = turned(np.array(check["outputs"][i], float)[batch])
        np.testing.assert_allclose(actual, expected, check["tolerance"], check["tolerance"])
print(f"onnxruntime {onnxruntime.__version__} gives the {len(rows)} recorded outputs.")
