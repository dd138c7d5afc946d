"""How the families of models write tool calls and mark their thinking."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from serve.tasks.chat.request import Tool, ToolCall

# In Mistral's later format, between a call's name and its id, and before its arguments.
CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as: opener, bracket, call, separator, call, ..., closer.

    A call is `{"name": NAME, ARGUMENTS_KEY: {...}}`, or without such a key `NAME[ARGS]{...}`.
    """

    name: str  # A value of the setting tool_call_parser.
    # Finds this format in a prompt with tools and a call. The tool is `probe`.
    signature: str
    # The usual one first. With "", calls at the start of an answer need none.
    openers: tuple[str, ...]
    bracket: str = ""
    separator: tuple[str, ...] = (",",)
    closer: tuple[str, ...] = ()
    arguments_key: str | None = "arguments"

    @property
    def punctuation(self) -> set[str]:
        """All that can stand between two calls, or after the last."""
        return {*self.openers, self.bracket, *self.separator, *self.closer} - {""}

    def head(self, name: str) -> tuple[str, ...]:
        """What comes before a call's arguments."""
        if self.arguments_key is None:
            return name, ARGS
        return (f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": ',)

    @property
    def tail(self) -> str:
        return "" if self.arguments_key is None else "}"

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = ("".join([*self.head(c.name), c.arguments or "{}", self.tail]) for c in calls)
        joined = "".join(self.separator).join(written)
        return self.openers[0] + self.bracket + joined + "".join(self.closer)


HERMES = ToolFormat(
    "hermes",  # Also Qwen, SmolLM3 and Granite 4.
    r"<tool_call>\s*\{\W",
    ("<tool_call>",),
    separator=("</tool_call>", "<tool_call>"),
    closer=("</tool_call>",),
)
# Of those that share a name, the first is taken if no signature tells them apart.
TOOL_FORMATS = (
    ToolFormat("mistral", r"\[TOOL_CALLS\]\s*\[", ("[TOOL_CALLS]",), "[", closer=("]",)),
    ToolFormat(
        "mistral",
        r"\[TOOL_CALLS\]\s*probe",
        ("[TOOL_CALLS]",),
        separator=("[TOOL_CALLS]",),
        arguments_key=None,
    ),
    ToolFormat(
        "phi4_mini_json",
        r"<\|tool\|>|functools\[",
        ("<|tool_call|>", "functools[", ""),
        "[",
        closer=("]", "<|/tool_call|>"),
    ),
    ToolFormat(
        "granite",
        r"<\|start_of_role\|>(available_)?tools<",
        ("<|tool_call|>", "<tool_call>", ""),
        "[",
        closer=("]",),
    ),
    HERMES,
    ToolFormat(
        "llama3_json",
        r'\{"name": "probe", "parameters": \{"probe_argument"',
        ("", "<|python_tag|>"),
        separator=(";",),
        arguments_key="parameters",
    ),
)
# For a model that has learnt no format: the least that it could be asked to write.
PLAIN_JSON = ToolFormat("plain", "", ("",), separator=(";",))


@dataclass(frozen=True)
class ThinkingFormat:
    name: str  # A value of the setting reasoning_parser.
    start: str
    end: str
    always: bool = False  # The answer begins inside the thinking, whatever the prompt says.
    inline: bool = False  # Its templates take earlier thinking only as part of the content.


THINKING_FORMATS = (
    ThinkingFormat("qwen3", "<think>", "</think>"),
    ThinkingFormat("deepseek_r1", "<think>", "</think>", always=True),
    ThinkingFormat("mistral", "[THINK]", "[/THINK]", inline=True),
)

MARKERS = frozenset([CALL_ID, ARGS]).union(
    *(each.punctuation for each in TOOL_FORMATS),
    *((each.start, each.end) for each in THINKING_FORMATS),
)


@dataclass(frozen=True)
class Syntax:
    """What one answer may hold, which its grammar and its parser agree on."""

    special: Mapping[str, int] = field(default_factory=dict)  # Markers that are special tokens.
    thinking: ThinkingFormat | None = None
    is_thinking: bool = False  # The prompt has opened the thinking.
    format: ToolFormat = PLAIN_JSON
    tools: Sequence[Tool] = ()  # Those that may be called.
    must_call: bool = False
    parallel: bool = True
    # The content is constrained, so calls take its place and never follow it.
    is_structured: bool = False

    @property
    def enforces_calls(self) -> bool:
        """Whether a grammar holds the calls to their format."""
        return self.must_call or any(self.is_structured or tool.strict for tool in self.tools)

    @property
    def openers(self) -> list[str]:
        """Beside constrained content a call needs an opener: both could begin with one brace."""
        is_ambiguous = self.is_structured and not self.must_call
        return [each for each in self.format.openers if self.tools and (each or not is_ambiguous)]
