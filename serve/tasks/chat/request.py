"""A chat, as every protocol hands it over."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from serve.grammars.limits import MAX_SCHEMA_DEPTH
from serve.tasks.validation import InvalidField, brief, check_count, weigh_json

MAX_MESSAGES = 10_000
MAX_PICTURES = 64  # In all messages together.
MAX_TOOLS = 512
MAX_TOOL_NAME_LENGTH = 256
MAX_TOOL_VALUES = 200_000  # In the parameters of all tools.

ToolMode = Literal["none", "auto", "required"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)  # A JSON schema.
    strict: bool = False  # Its arguments are enforced even if the model chooses to call it.


@dataclass(frozen=True)
class ToolChoice:
    mode: ToolMode = "auto"
    names: Sequence[str] | None = None  # The tools that may be called. None is all of them.
    parallel: bool = True

    @classmethod
    def named(cls, name: str) -> "ToolChoice":
        """Exactly one call, of this tool."""
        return cls("required", [name], parallel=False)


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, unless the model that wrote it went wrong.


@dataclass(frozen=True)
class Message:
    role: str
    content: str | Sequence[str | bytes] = ""  # Or parts in order: texts, and pictures' files.
    name: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""

    @property
    def parts(self) -> Sequence[str | bytes]:
        return [self.content] if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool | None = None  # None is true, unless the last message goes on.
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidField("continue_final_message", "needs add_generation_prompt to be false")
        check_count("messages", len(self.pictures), "pictures", MAX_PICTURES)
        check_count("tools", len(self.tools), "items", MAX_TOOLS)
        names: set[str] = set()
        for name in (tool.name for tool in self.tools):
            if not (0 < len(name) <= MAX_TOOL_NAME_LENGTH and name.isprintable()):
                raise InvalidField(
                    "tools",
                    f"the name {brief(name)} must be 1 to {MAX_TOOL_NAME_LENGTH} printable "
                    "characters",
                )
            if name != name.strip():
                raise InvalidField("tools", f"the name {brief(name)} begins or ends with a blank")
            if name in names:
                raise InvalidField("tools", f"has two tools with the name {brief(name)}")
            names.add(name)
        for name in self.tool_choice.names or ():
            if name not in names:
                raise InvalidField("tool_choice", f"names {brief(name)}, which is not in tools")
        if self.tool_choice.mode == "required" and not self.callable_tools:
            raise InvalidField("tool_choice", "requires a call, and there is no tool to call")

    @property
    def pictures(self) -> list[bytes]:
        return [part for each in self.messages for part in each.parts if isinstance(part, bytes)]

    @property
    def callable_tools(self) -> list[Tool]:
        choice = self.tool_choice
        if choice.mode == "none":
            return []
        names = None if choice.names is None else set(choice.names)
        return [tool for tool in self.tools if names is None or tool.name in names]

    def weigh(self) -> int:
        """The bytes that its calls' arguments take once they are parsed for a template.

        Raises InvalidField for more JSON than a template can write in good time.
        """
        _check_extent(self.tools)
        calls = (call for message in self.messages for call in message.tool_calls)
        return weigh_json("tool_calls", (call.arguments.encode() for call in calls))


def _check_extent(tools: Sequence[Tool]) -> None:
    """Templates indent a schema, which costs its values times its depth."""
    parents: list[Any] = [tool.parameters for tool in tools]
    values = 0
    for _ in range(MAX_SCHEMA_DEPTH):
        values += sum(map(len, parents))
        check_count("tools", values, "values or more in their parameters", MAX_TOOL_VALUES)
        level = (v for each in parents for v in (each.values() if isinstance(each, dict) else each))
        if not (parents := [each for each in level if isinstance(each, dict | list)]):
            return
    raise InvalidField("tools", f"has parameters nested over {MAX_SCHEMA_DEPTH} deep, the limit")
