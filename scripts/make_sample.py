"""Extract the bundled sample from Debian's dataset-fashion-mnist.

    apt-get install dataset-fashion-mnist && python scripts/make_sample.py

It takes the first 700 training and the first 100 test images of each class.
"""

import numpy as np

from toughen.data import load_data
from toughen.data.registry import SAMPLE_FILE

fashion = load_data("/usr/share/datasets/fashion-mnist")
arrays = {}
for name, split, count_per_class in (("train", fashion.train, 700), ("test", fashion.test, 100)):
    labels = split.labels.numpy()
    class_indices = [np.flatnonzero(labels == label)[:count_per_class] for label in range(10)]
    indices = np.sort(np.concatenate(class_indices))
    arrays[f"{name}_images"] = split.inputs.numpy()[indices]
    arrays[f"{name}_labels"] = labels[indices].astype(np.uint8)
np.savez_compressed(SAMPLE_FILE, **arrays)
print(f"{SAMPLE_FILE}: {SAMPLE_FILE.stat().st_size:,} bytes")
