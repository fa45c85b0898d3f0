"""All that the rest of quakecd knows of a model.

A family is a folder beside this file that exports a `Config`. Its config builds a `Backbone`, most simply by giving
`VisionLanguageModel` a tower. Each weight carries its logical `axes`, which `distributed.sharding` maps to the mesh.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

from flax import nnx
from jaxtyping import Array, Bool, Float, Int, UInt8

from quakecd.train.models.cache import Cache, Prefix
from quakecd.train.models.chat import ChatFormat
from quakecd.train.models.compute import Compute
from quakecd.train.models.decoder import Decoder, DecoderConfig, Embedded, Hidden, Positions
from quakecd.train.models.layers import TokenTable
from quakecd.train.models.packing import Packing

Images = UInt8[Array, "batch images height width 3"]


class ImageFeatures(NamedTuple):
    """What a vision tower makes of each image."""

    tokens: Float[Array, "*batch images rows columns width"]
    deepstack: tuple[Float[Array, "*batch images rows columns width"], ...] = ()
    """One to be added to the visual tokens after each of the decoder's first layers."""
    patches: Float[Array, "*batch images patch_rows patch_columns features"] | None = None
    """The outputs of the tower's layers that were asked for, side by side."""


@runtime_checkable
class Tower(Protocol):
    def __call__(self, images: Images, compute: Compute, layers: tuple[int, ...] = ()) -> ImageFeatures:
        """`layers`, counted from 1, are those whose patches are wanted."""

    @property
    def frozen(self) -> Sequence[nnx.Module]:
        """Its parts that no stage may train."""


@runtime_checkable
class VisionConfig(Protocol):
    """The sizes of a vision transformer. A `side` is that of a square image in pixels."""

    @property
    def depth(self) -> int: ...
    @property
    def hidden_size(self) -> int: ...
    @property
    def intermediate_size(self) -> int: ...
    @property
    def num_heads(self) -> int: ...
    @property
    def resizes(self) -> bool:
        """Whether every image is resized to one size, so that a crop would be seen at another scale."""

    def patches_per_side(self, side: int) -> int: ...
    def tokens_per_side(self, side: int) -> int: ...
    def flops(self, side: int) -> float:
        """Of one image's forward pass."""


@runtime_checkable
class ModelConfig(Protocol):
    """One checkpoint's `config.json`, and what holds for its whole family."""

    family: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    supported: ClassVar[str]
    """Which checkpoints of the family load, in words."""
    chat: ClassVar[ChatFormat]

    @property
    def text(self) -> DecoderConfig: ...
    @property
    def vision(self) -> VisionConfig: ...
    @property
    def image_token_id(self) -> int: ...
    @property
    def tie_word_embeddings(self) -> bool: ...

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> "ModelConfig":
        """Raises KeyError or TypeError if it is incomplete."""

    @classmethod
    def published(cls, name: str) -> Mapping[str, Any] | None:
        """The `config.json` of a checkpoint on the Hub, if it is known without the network."""

    def build(self, compute: Compute, rngs: nnx.Rngs, tower: Tower | None = None) -> "Backbone":
        """A model with random weights. A `tower` takes the place of the family's own."""

    def image_settings(self) -> dict[str, Any]:
        """The values in `preprocessor_config.json` that the tower assumes."""

    def processor_files(self, side: int) -> dict[str, dict[str, Any]]:
        """The JSON files, by name, that make transformers prepare images of this size as the tower does."""


@runtime_checkable
class Backbone(Protocol):
    """A vision-language model, as an NNX module."""

    config: ModelConfig
    compute: Compute
    visual: Tower
    language_model: Decoder
    lm_head: TokenTable | None
    """None if the embedding serves as the head."""

    @property
    def token_tables(self) -> list[TokenTable]:
        """The embedding, then the head if it is not the same table."""

    def encode_images(self, images: Images, layers: tuple[int, ...] = ()) -> ImageFeatures: ...

    def embed(self, ids: Int[Array, "batch *length"]) -> Float[Array, "batch *length width"]: ...

    def embed_prompts(
        self, ids: Int[Array, "batch length"], valid: Bool[Array, "batch length"] | None, features: ImageFeatures
    ) -> Embedded:
        """Placeholders take visual tokens in order. With no padding `valid` is None, which spares attention a mask."""

    def prefill(self, prompts: Embedded) -> tuple[Float[Array, "batch length width"], Prefix]:
        """The hidden states of prompts, and their keys and values."""

    def read(
        self, prompts: Embedded, x: Hidden, positions: Positions, packing: Packing
    ) -> Float[Array, "shards 1 room width"]:
        """The hidden states of whole answers, packed. A group of them shares each prompt."""

    def decode_step(self, cache: Cache, x: Hidden, positions: Positions) -> tuple[Hidden, Cache]:
        """The hidden states of a few more tokens of each answer."""

    def logits(self, hidden: Float[Array, "batch *length width"]) -> Float[Array, "batch *length vocab"]: ...

    def prompt_positions(
        self, is_image: Bool[Array, "batch length"], valid: Bool[Array, "batch length"], rows: int, columns: int
    ) -> Int[Array, "batch length axes"]:
        """For images of `rows` x `columns` tokens. The axes are time, and then row and column if the model has them."""

    def tensor_name(self, path: str) -> str:
        """What checkpoints call the weight at a dotted path. `{}` stands for the index of a stacked layer."""
