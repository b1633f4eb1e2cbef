"""The script that a competent user would write: Pillow, timm in fp32, easyfsl and FAISS Flat.

baseline.py build WEIGHTS FOLDER OUT  |  baseline.py predict WEIGHTS INDEX IMAGE
"""

import sys
from pathlib import Path
from typing import Any

import faiss
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision import datasets, transforms

TRANSFORM = transforms.Compose(
    [
        transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC),
        transforms.ToTensor(),
        transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ]
)


def network(weights: str | Path) -> Any:
    model = timm.create_model("vit_small_patch14_dinov2", img_size=224)
    model.load_state_dict(load_file(weights))
    return model.eval()


@torch.inference_mode()
def build(weights: str, folder: str, out: str) -> None:
    from easyfsl.methods.utils import compute_prototypes

    model, data = network(weights), datasets.ImageFolder(folder, TRANSFORM)
    batches = torch.utils.data.DataLoader(data, batch_size=8, num_workers=2)
    features = torch.cat([model(images) for images, _ in batches])
    index = faiss.IndexFlatL2(features.shape[1])
    index.add(compute_prototypes(features, torch.tensor(data.targets)).numpy())
    faiss.write_index(index, out)
    Path(f"{out}.labels").write_text("\n".join(data.classes))
    torch.save((features, data.targets, [path for path, _ in data.samples]), f"{out}.features")


@torch.inference_mode()
def predict(weights: str, index: str, image: str) -> None:
    feature = network(weights)(TRANSFORM(Image.open(image).convert("RGB"))[None])
    best = faiss.read_index(index).search(feature.numpy(), 1)[1][0, 0]
    print(Path(f"{index}.labels").read_text().splitlines()[best])


if __name__ == "__main__":
    (build if sys.argv[1] == "build" else predict)(*sys.argv[2:])
