"""How a request wants an encoder's texts read, by the names of vLLM and TEI."""

from typing import Annotated

from pydantic import BeforeValidator

from quant.inputs.tokenizer import Side
from serve.tasks.inputs import TextOptions
from serve.tasks.validation import Fields

# TEI's clients write "Left".
_Side = Annotated[Side, BeforeValidator(lambda v: v.lower() if isinstance(v, str) else v)]


class TextFields(Fields):
    truncate: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_direction: _Side | None = None
    prompt_name: str | None = None

    def text_options(self) -> TextOptions:
        return TextOptions(
            self.truncate, self.truncate_prompt_tokens, self.truncation_direction, self.prompt_name
        )
