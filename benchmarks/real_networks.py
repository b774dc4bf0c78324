"""Checks two trained networks that are no transformers models, in fp32 and int8: ResNet-18, and MTCNN's last stage.

    pip install timm requests && pip install --no-deps facenet-pytorch
    python -m benchmarks.real_networks

Their inputs are our drawn images, so the scores say how well an export agrees, and nothing of its accuracy.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np

from exportgate.tasks.modalities.image_files import draw_image

_IMAGES = 96
# The side of each network's images, by the name of the function that loads it.
_SIDES = {"resnet18": 128, "onet": 48}


def resnet18():
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True).eval()


def onet():
    from facenet_pytorch.models.mtcnn import ONet

    return ONet().eval()


def main():
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "build/real-networks")
    folder.mkdir(parents=True, exist_ok=True)
    matrix = '[exportgate]\ntargets = ["onnx", "onnx-int8"]\n'
    for name, side in _SIDES.items():
        images = np.stack([draw_image(seed).resize((side, side)) for seed in range(_IMAGES)])
        np.savez(folder / f"{name}.npz", images.transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1)
        matrix += f"[models.{name}]\nmodule = '{Path(__file__).resolve()}:{name}'\ninputs = '{name}.npz'\n"
    (folder / "models.toml").write_text(matrix, encoding="utf-8")
    raise SystemExit(subprocess.call([sys.executable, "-m", "exportgate", "run", "-m", "not latency"], cwd=folder))


if __name__ == "__main__":
    main()
