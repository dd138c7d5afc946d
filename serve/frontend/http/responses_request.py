"""The body of a request to /v1/responses. Nothing is stored, so it holds the whole chat."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from serve.frontend.http.openai_chat import (
    Arguments,
    Content,
    Files,
    FormatFields,
    FunctionFields,
    SchemaFields,
    TextContent,
    image_urls,
    read_role,
    read_tool_choice,
    with_files,
)
from serve.frontend.http.openai_requests import Hints, TextBody
from serve.tasks.chat.request import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Chat,
    Message,
    ReasoningEffort,
    ToolCall,
)
from serve.tasks.constraints import Constraint, at_most_one
from serve.tasks.sampling import SamplingParameters
from serve.tasks.validation import Fields, InvalidField, only

Stored = Annotated[
    Any, only(problem="needs stored state, and there is none. Send all of the input")
]


class _Item(Fields):
    id: Any = None
    status: Any = None


class _Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    phase: Any = None


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: TextContent = ""
    summary: Any = None
    encrypted_content: Any = None  # Another server's.


class _FunctionCall(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Arguments = ""
    parsed_arguments: Any = None


class _FunctionCallOutput(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Content
    name: str = ""


def _typed(item: Any) -> Any:
    return {"type": "message", **item} if isinstance(item, dict) else item


def _listed(input: Any) -> Any:
    return [{"role": "user", "content": input}] if isinstance(input, str) else input


Item = Annotated[
    _Message | _Reasoning | _FunctionCall | _FunctionCallOutput,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]


class _FunctionType(Fields):
    type: Literal["function"]


class _Tool(FunctionFields, _FunctionType):
    """Its type is checked first, so that a built-in tool is refused for that."""


class _Format(FormatFields, SchemaFields):
    def constraint(self) -> Constraint | None:
        return self._constraint("text.format", self)


class _Text(Fields):
    format: _Format = _Format(type="text")
    verbosity: Annotated[str, only("medium")] = "medium"


class _ReasoningOptions(Fields):
    effort: ReasoningEffort | None = None
    # The thinking itself is sent, and never a summary.
    summary: Any = None
    generate_summary: Any = None


class ResponsesBody(TextBody, Hints):
    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_listed),
    ]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[_Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    n: Annotated[int, only(1)] = 1
    background: Annotated[bool, only(False)] = False
    # With either, an input that does not fit is refused.
    truncation: Literal["auto", "disabled"] = "disabled"
    top_logprobs: Annotated[int, only(0)] = 0
    include: list[Literal["reasoning.encrypted_content"]] = Field([], fail_fast=True)
    max_tool_calls: Any = None  # It counts only built-in tools.
    previous_response_id: Stored = None
    conversation: Stored = None
    prompt: Stored = None

    def sampling(self, defaults: Mapping[str, float], room: int) -> SamplingParameters:
        parameters = super().sampling(defaults, room)
        parameters.max_tokens = self.max_output_tokens or parameters.max_tokens
        return parameters

    def constraint(self) -> Constraint | None:
        return at_most_one([self.text.format.constraint(), super().constraint()])

    def image_urls(self) -> dict[str, str]:
        return image_urls("input", map(_named_content, self.input))

    def chat(self, files: Files) -> Chat:
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += (_as_message(each, files) for each in self.input if not _is_unreadable(each))
        if not messages:
            raise InvalidField("input", "has only reasoning without content")
        return Chat(
            list(_turns(messages)),
            self.chat_template_kwargs,
            [each.tool() for each in self.tools],
            read_tool_choice(self.tool_choice, self.parallel_tool_calls),
            self.reasoning.effort,
        )


def _is_unreadable(item: Item) -> bool:
    """Another server's thinking, which would make an empty turn."""
    return isinstance(item, _Reasoning) and not item.content


def _named_content(item: Item) -> tuple[str, Content]:
    name = "output" if isinstance(item, _FunctionCallOutput) else "content"
    return name, getattr(item, name, "")


def _as_message(item: Item, files: Files) -> Message:
    match item:
        case _Message():
            return Message(read_role(item.role), with_files(item.content, files))
        case _Reasoning():
            return Message("assistant", reasoning=item.content)
        case _FunctionCall():
            call = ToolCall(item.call_id, item.name, item.arguments)
            return Message("assistant", tool_calls=[call])
        case _FunctionCallOutput():
            return Message(
                "tool", with_files(item.output, files), item.name, tool_call_id=item.call_id
            )


def _turns(messages: Iterable[Message]) -> Iterator[Message]:
    """A turn of the assistant comes as several items, and templates take one system message."""
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role in ("assistant", "system"):
            yield Message(
                role,
                _joined([each for each in run if each.content]),
                reasoning="\n\n".join(each.reasoning for each in run if each.reasoning),
                tool_calls=[call for each in run for call in each.tool_calls],
            )
        else:
            yield from run


def _joined(messages: list[Message]) -> str | list[str | bytes]:
    if all(isinstance(each.content, str) for each in messages):
        return "\n\n".join(each.text for each in messages)
    return [part for each in messages for part in each.parts]
