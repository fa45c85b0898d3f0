"""Holds the convolutional tower's trunk to torchvision's ResNet-18, with random weights and batch-norm statistics.

TORCH_PYTHON tools/reference/check_resnet.py record FOLDER
uv run tools/reference/check_resnet.py compare FOLDER
"""

import sys
from pathlib import Path

import numpy as np

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 64, 96, 3), np.uint8)


def record(folder: Path) -> None:
    import safetensors.torch
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.resnet18().eval().requires_grad_(False)
    for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        for positive, signed in ((norm.weight, norm.bias), (norm.running_var, norm.running_mean)):
            positive.uniform_(0.5, 1.5)
            signed.normal_(0, 0.3)
    imagenet = torchvision.models.ResNet18_Weights.DEFAULT.transforms()
    x = torchvision.transforms.Normalize(imagenet.mean, imagenet.std)(torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255)
    fine = model.layer1(model.maxpool(model.relu(model.bn1(model.conv1(x)))))
    stages = fine, (coarse := model.layer2(fine)), model.layer3(coarse)
    np.savez(folder / "maps.npz", *(maps.permute(0, 2, 3, 1).numpy() for maps in stages))
    safetensors.torch.save_file(model.state_dict(), folder / "resnet.safetensors")


def compare(folder: Path) -> None:
    import safetensors.numpy
    from flax import nnx

    from quakecd.train.models.towers.resnet import Trunk
    from quakecd.train.models.vit import normalise

    (trunk := Trunk(nnx.Rngs(0), stages=3)).load(safetensors.numpy.load_file(folder / "resnet.safetensors"))
    for ours, theirs in zip(trunk(normalise(PIXELS)), np.load(folder / "maps.npz").values(), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4, equal_nan=False)


if __name__ == "__main__":
    {"record": record, "compare": compare}[sys.argv[1]](Path(sys.argv[2]))
