"""The fields that make up a chat in OpenAI's requests: messages, tools and response formats."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, Protocol

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import to_json

from serve.frontend.call import Call
from serve.frontend.image_urls import read_images
from serve.tasks.chat.request import (
    MAX_MESSAGES,
    MAX_PICTURES,
    MAX_TOOLS,
    Chat,
    Message,
    ReasoningEffort,
    Tool,
    ToolCall,
    ToolChoice,
)
from serve.tasks.constraints import Constraint, Schema
from serve.tasks.validation import Fields, InvalidField, brief, check_count


@dataclass(frozen=True, slots=True)
class ImageUrl:
    url: str


Files = Mapping[str, bytes]  # By URL.


def _part(part: Any) -> str | ImageUrl:
    """A picture's `detail` is a hint for OpenAI's own models. Here the processor decides."""
    match part:
        case {"type": "text" | "input_text" | "output_text" | "reasoning_text", "text": str(text)}:
            return text
        case {"type": "image_url" | "input_image", "image_url": str(url) | {"url": str(url)}}:
            return ImageUrl(url)
    raise ValueError(
        'supports only parts such as {"type": "text", "text": "..."} and '
        '{"type": "image_url", "image_url": {"url": "..."}}'
    )


def _content(content: Any) -> str | list[str | ImageUrl]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("must be a text, or a list of parts")
    parts = list(map(_part, content))
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def _text(content: Any) -> str:
    if not isinstance(text := _content(content), str):
        raise ValueError("cannot have a picture")
    return text


Content = Annotated[Any, BeforeValidator(_content)]
TextContent = Annotated[str, BeforeValidator(_text)]
# OpenAI has them as text. Code written for transformers has the object.
Arguments = Annotated[str, BeforeValidator(lambda v: to_json(v) if isinstance(v, dict) else v)]


def image_urls(field: str, contents: Iterable[tuple[str, Content]]) -> dict[str, str]:
    """By where they are, given the contents of `field`'s items and their names."""
    urls = {
        f"{field}[{n}].{name}[{at}]": part.url
        for n, (name, content) in enumerate(contents)
        if not isinstance(content, str)
        for at, part in enumerate(content)
        if isinstance(part, ImageUrl)
    }
    check_count(field, len(urls), "pictures", MAX_PICTURES)
    return urls


def with_files(content: Content, files: Files) -> str | list[str | bytes]:
    if isinstance(content, str):
        return content
    return [files[part.url] if isinstance(part, ImageUrl) else part for part in content]


class HasChat(Protocol):
    def image_urls(self) -> dict[str, str]: ...

    def chat(self, files: Files) -> Chat: ...


async def read_chat(call: Call, body: HasChat) -> Chat:
    files = await read_images(call, await call.offload(body.image_urls, call.size))
    return await call.offload(partial(body.chat, files), call.size)


def read_role(role: str) -> str:
    return "system" if role == "developer" else role


class FunctionFields(Fields):
    name: str
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


def read_tool_choice(given: Any, parallel: bool) -> ToolChoice:
    """A chat nests what a response has flat, and either form will do for both."""

    def flat(value: Any) -> Any:
        kind = value.get("type") if isinstance(value, dict) else None
        nested = value.get(kind) if isinstance(kind, str) else None
        return {**nested, "type": kind} if isinstance(nested, dict) else value

    def name(tool: Any) -> str:
        match flat(tool):
            case {"type": "function", "name": str(found)}:
                return found
        raise InvalidField(
            "tool_choice",
            f'must be "none", "auto", "required", a function or allowed_tools (got {brief(tool)})',
        )

    match flat(given):
        case "none" | "auto" | "required":
            return ToolChoice(given, None, parallel)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return ToolChoice(mode, list(map(name, tools)), parallel)
    return ToolChoice.named(name(given))


class SchemaFields(Fields):
    schema_: Schema = Field(default=None, alias="schema")
    # The schema is always enforced, and the model is not shown these.
    name: Any = None
    description: Any = None
    strict: Any = None


class FormatFields(Fields):
    type: Literal["text", "json_object", "json_schema"]

    def _constraint(self, field: str, given: SchemaFields | None) -> Constraint | None:
        schema = given.schema_ if given else None
        if self.type != "json_schema":
            if schema is not None:
                raise InvalidField(field, 'has a schema, so its type must be "json_schema"')
            return Constraint(field, "json_object") if self.type == "json_object" else None
        if schema is None:
            raise InvalidField(field, 'needs a schema, since its type is "json_schema"')
        return Constraint(field, "json", schema)


class ResponseFormat(FormatFields):
    json_schema: SchemaFields | None = None

    def constraint(self) -> Constraint | None:
        return self._constraint("response_format", self.json_schema)


class _Definition(FunctionFields):
    type: Literal["function"] = "function"  # Open WebUI has it here too.
    returns: Any = Field(default=None, alias="return")  # From transformers. vLLM drops it too.


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: _Definition
    cache_control: Any = None


class _Function(Fields):
    name: str
    arguments: Arguments = ""
    parsed_arguments: Any = None


class _ToolCall(Fields):
    type: Literal["function"] = "function"
    id: str = ""
    function: _Function
    index: Any = None


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's later name for it.
    tool_calls: list[_ToolCall] = Field([], fail_fast=True)
    tool_call_id: str = ""
    cache_control: Any = None  # The prefix cache needs no marks.
    # Clients send an earlier reply back whole, with what they have added to it.
    annotations: Any = None
    parsed: Any = None
    provider_specific_fields: Any = None
    refusal: Any = None

    @model_validator(mode="after")
    def _check_role(self) -> "_Message":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("can have tool_calls only with the role assistant")
        return self

    def message(self, files: Files) -> Message:
        return Message(
            read_role(self.role),
            with_files(self.content, files),
            self.name,
            self.reasoning_content or self.reasoning,
            [ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls],
            self.tool_call_id,
        )


Messages = Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class ChatFields(Fields):
    messages: Messages = Field([])
    tools: list[_Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    # vLLM's.
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def image_urls(self) -> dict[str, str]:
        return image_urls("messages", (("content", each.content) for each in self.messages))

    def chat(self, files: Files) -> Chat:
        return Chat(
            [each.message(files) for each in self.messages],
            self.chat_template_kwargs,
            [each.function.tool() for each in self.tools],
            read_tool_choice(self.tool_choice, self.parallel_tool_calls),
            self.reasoning_effort,
            self.add_generation_prompt,
            self.continue_final_message,
        )
