"""How a family of models spells a conversation."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """The tokens and the prompt around an answer. The chat template itself comes with the tokenizer."""

    pad: str
    end: str
    """Ends the assistant's turn."""
    image: str
    """The placeholder for one visual token."""
    image_frame: str = "{}"
    """What the family's processor writes around an image's placeholders."""
    think: str = "<think>"
    end_think: str = "</think>"
    has_trace_tags: bool = True
    """Whether pretrained checkpoints know those two. If not, they are added and learned like the mask's tokens."""
    reserved_prefix: str | None = None
    """Tokens that begin so are unused, and new tokens take their rows."""

    def prompt(self, tokenizer: Any, instruction: str) -> str:
        """The user's turn and the opening of the assistant's, with one placeholder for each image."""
        text = tokenizer.apply_chat_template(conversation(instruction), add_generation_prompt=True, tokenize=False)
        return text.replace(self.image, self.image_frame.format(self.image))


def conversation(instruction: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [{"type": "image"}, {"type": "image"}, {"type": "text", "text": instruction}]}]
