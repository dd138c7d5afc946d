"""Reads a GenerateRequest into the terms of the tasks."""

from functools import partial
from typing import Any, Literal, cast, get_args

from serve.errors import InvalidArgument
from serve.frontend.call import Call
from serve.stubs import warmserve_pb2 as pb
from serve.tasks.chat.request import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Chat,
    Message,
    ReasoningEffort,
    Tool,
    ToolCall,
    ToolChoice,
    ToolMode,
)
from serve.tasks.constraints import Constraint, at_most_one
from serve.tasks.prompts import Input
from serve.tasks.sampling import SamplingParameters
from serve.tasks.validation import InvalidField, brief, check_count, json_object, weigh_json

_OptionalFlag = Literal["add_generation_prompt", "add_special_tokens", "parallel_tool_calls"]
_CHAT_FIELDS = (
    *("template_arguments", "tools", "tool_choice", "tool_name", "allowed_tools"),
    *("reasoning_effort", "add_generation_prompt", "continue_final_message"),
)


def read_sampling(request: pb.GenerateRequest) -> SamplingParameters:
    return SamplingParameters.parse({f.name: value for f, value in request.sampling.ListFields()})


def read_constraint(request: pb.GenerateRequest) -> Constraint | None:
    values = {
        "json_schema": request.json_schema,
        "json_object": request.json_object,
        "regex": request.regex,
        "choice": list(request.choice),
        "grammar": request.grammar,
    }
    return at_most_one(
        Constraint(field, field.removesuffix("_schema"), value)
        for field, value in values.items()
        if value
    )


async def read_input(call: Call, request: pb.GenerateRequest) -> Input:
    given = [name for name in ("prompt", "messages", "prompt_tokens") if getattr(request, name)]
    if not given:
        raise InvalidArgument("The prompt is empty. Give prompt, messages or prompt_tokens")
    if len(given) > 1:
        raise InvalidArgument(f"Give only one of {' and '.join(given)}")
    special = _optional(request, "add_special_tokens")
    if request.messages:
        return Input("messages", await _chat(call, request), special)
    for name in _CHAT_FIELDS:
        if getattr(request, name):
            raise InvalidField(name, "needs messages")
    return Input(given[0], request.prompt or request.prompt_tokens, special)


async def _chat(call: Call, request: pb.GenerateRequest) -> Chat:
    check_count("messages", len(request.messages), "items", MAX_MESSAGES)
    check_count("tools", len(request.tools), "items", MAX_TOOLS)
    schemas = (tool.parameters.encode() for tool in request.tools)
    size = await call.offload(partial(weigh_json, "tools", schemas), call.size)
    call.reserve(size=size, what="its tools")
    variables = await call.read_json("template_arguments", request.template_arguments)
    return await call.offload(partial(_read_chat, request, variables), call.size)


def _read_chat(request: pb.GenerateRequest, variables: dict[str, Any]) -> Chat:
    effort = _one_of("reasoning_effort", request.reasoning_effort, get_args(ReasoningEffort))
    return Chat(
        [_message(n, each) for n, each in enumerate(request.messages)],
        variables,
        [_tool(n, each) for n, each in enumerate(request.tools)],
        _tool_choice(request),
        cast(ReasoningEffort | None, effort),
        _optional(request, "add_generation_prompt"),
        request.continue_final_message,
    )


def _message(n: int, message: pb.ChatMessage) -> Message:
    if not message.role:
        raise InvalidField(f"messages[{n}].role", "is empty")
    return Message(
        message.role,
        message.content,
        message.name,
        message.reasoning_content,
        [ToolCall(each.id, each.name, each.arguments) for each in message.tool_calls],
        message.tool_call_id,
    )


def _tool(n: int, tool: pb.Tool) -> Tool:
    parameters = json_object(f"tools[{n}].parameters", tool.parameters or "{}")
    return Tool(tool.name, tool.description, parameters, tool.strict)


def _tool_choice(request: pb.GenerateRequest) -> ToolChoice:
    mode = _one_of("tool_choice", request.tool_choice, get_args(ToolMode))
    if not request.tool_name:
        parallel = _optional(request, "parallel_tool_calls") is not False
        return ToolChoice(
            cast(ToolMode, mode or "auto"), [*request.allowed_tools] or None, parallel
        )
    if request.allowed_tools:
        raise InvalidField("tool_name", "cannot be combined with allowed_tools")
    if mode not in (None, "required"):
        raise InvalidField("tool_name", f"cannot be combined with the tool_choice {mode}")
    return ToolChoice.named(request.tool_name)


def _one_of(field: str, value: str, allowed: tuple[str, ...]) -> str | None:
    if value and value not in allowed:
        raise InvalidField(field, f"must be one of {', '.join(allowed)} (got {brief(value)})")
    return value or None


def _optional(request: pb.GenerateRequest, flag: _OptionalFlag) -> bool | None:
    return getattr(request, flag) if request.HasField(flag) else None
