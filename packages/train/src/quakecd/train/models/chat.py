"""How a family of models spells a conversation."""

import dataclasses
from typing import Any

_TEXT = "QUAKECD-PROMPT"
"""Stands for the text while the template is rendered, so that the text itself is never parsed."""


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

    def around_text(self, tokenizer: Any, images: int) -> tuple[str, str]:
        """What comes before a prompt's text, with one placeholder for each image, and after it, up to the answer."""
        chat = tokenizer.apply_chat_template(conversation(_TEXT, images), add_generation_prompt=True, tokenize=False)
        head, _, tail = chat.replace(self.image, self.image_frame.format(self.image)).partition(_TEXT)
        return head, tail

    def answering_template(self, tokenizer: Any) -> str:
        """The tokenizer's chat template, less the `<think>` that a Thinking checkpoint's ends with."""
        _, tag, rest = self.around_text(tokenizer, 1)[1].rpartition(self.think)
        if not tag or rest.strip():
            return tokenizer.chat_template
        cut = f"chat[:-{len(tag + rest)}] if add_generation_prompt else chat"
        return "{% set chat %}" + tokenizer.chat_template.removesuffix("\n") + "{% endset %}{{ " + cut + " }}"


def conversation(text: str, images: int = 2) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}]
