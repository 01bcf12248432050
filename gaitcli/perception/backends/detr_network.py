"""DETR (Carion et al., 2020), reduced to person detection. Attribute names follow Meta's checkpoint."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.models import resnet50

from gaitcli.errors import GaitError
from gaitcli.perception.backends.crops import normalize_imagenet

WIDTH, HEAD_COUNT, FEEDFORWARD_WIDTH, LAYER_COUNT, QUERY_COUNT = 256, 8, 2048, 6, 100
HEAD_WIDTH = WIDTH // HEAD_COUNT
CLASS_COUNT, PERSON_CLASS = 92, 1


class Attention(nn.Module):
    """Multi-head attention over queries, keys and values of shape [n, tokens, WIDTH]."""

    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        projected = self.q_proj(queries), self.k_proj(keys), self.v_proj(values)
        q, k, v = (x.reshape(x.shape[0], -1, HEAD_COUNT, HEAD_WIDTH).transpose(1, 2) for x in projected)
        return self.out_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class TransformerLayer(nn.Module):
    """A post-norm transformer layer, with `cross_attention` to the encoder's output in the decoder."""

    def __init__(self, cross_attention: bool) -> None:
        super().__init__()
        self.self_attn, self.self_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        if cross_attention:
            self.encoder_attn, self.encoder_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, FEEDFORWARD_WIDTH), nn.Linear(FEEDFORWARD_WIDTH, WIDTH)
        self.final_layer_norm = nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor, positions: Tensor, memory: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Transform `x`. `positions` offset queries and keys. `memory` is the encoder's keys and values."""
        x = self.self_attn_layer_norm(x + self.self_attn(x + positions, x + positions, x))
        if memory is not None:
            x = self.encoder_attn_layer_norm(x + self.encoder_attn(x + positions, *memory))
        return self.final_layer_norm(x + self.fc2(F.relu(self.fc1(x))))


class DetrNetwork(nn.Module):
    """DETR with a ResNet-50 backbone."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential()
        for name, module in list(resnet50().named_children())[:-2]:
            self.backbone.add_module(name, module)
        self.input_projection = nn.Conv2d(2048, WIDTH, 1)
        self.encoder = nn.ModuleList(TransformerLayer(cross_attention=False) for _ in range(LAYER_COUNT))
        self.decoder = nn.ModuleList(TransformerLayer(cross_attention=True) for _ in range(LAYER_COUNT))
        self.query_position_embeddings = nn.Embedding(QUERY_COUNT, WIDTH)
        self.layernorm = nn.LayerNorm(WIDTH)
        self.class_labels_classifier = nn.Linear(WIDTH, CLASS_COUNT)
        self.bbox_predictor = nn.ModuleList(nn.Linear(WIDTH, size) for size in (WIDTH, WIDTH, 4))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map uint8 RGB [n, h, w, 3] to person scores [n, 100] and boxes [n, 100, 4] (centre, size; 0..1)."""
        features = self.input_projection(self.backbone(normalize_imagenet(images)))
        positions = encode_positions(features)
        tokens = features.flatten(2).transpose(1, 2)
        for layer in self.encoder:
            tokens = layer(tokens, positions)

        queries = self.query_position_embeddings.weight.expand(images.shape[0], -1, -1)
        objects = torch.zeros_like(queries)
        for layer in self.decoder:
            objects = layer(objects, queries, (tokens + positions, tokens))
        objects = self.layernorm(objects)

        first, second, third = self.bbox_predictor
        boxes = third(F.relu(second(F.relu(first(objects))))).float().sigmoid()
        return self.class_labels_classifier(objects).softmax(-1)[..., PERSON_CLASS], boxes


def encode_positions(features: Tensor) -> Tensor:
    """Return [1, h * w, 256] for `features` [n, c, h, w]: sinusoidal encodings of row, then column."""
    ones = torch.ones_like(features[0, 0], dtype=torch.float32)
    rows, columns = ones.cumsum(0), ones.cumsum(1)
    angles = torch.stack([rows / rows[-1:], columns / columns[:, -1:]], -1) * 2 * math.pi
    periods = 10_000 ** (torch.arange(WIDTH // 4, device=features.device) / (WIDTH // 4))
    phases = angles[..., None] / periods
    return torch.stack([phases.sin(), phases.cos()], -1).reshape(1, -1, WIDTH)


def load_detr(path: Path) -> DetrNetwork:
    """Load the checkpoint at `path` in evaluation mode. Raises `GaitError` if it is not DETR-ResNet-50."""

    def convert_name(name: str) -> str:
        name = name.removeprefix("model.").replace("conv_encoder.model.", "")
        return name.replace(".layers.", ".").replace("decoder.layernorm", "layernorm")

    network = DetrNetwork()
    try:
        network.load_state_dict({convert_name(name): weights for name, weights in load_file(path).items()})
    except (SafetensorError, RuntimeError) as error:
        raise GaitError(f"{path}: damaged, or not the weights of facebook/detr-resnet-50") from error
    return network.eval()
