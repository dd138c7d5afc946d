"""Reads a GenerateRequest into the terms of the tasks."""

from functools import partial
from typing import Any, cast, get_args

from serve.errors import InvalidArgument
from serve.frontend.call import Call
from serve.frontend.rpc.fields import one_of, only_given, optional, read_values
from serve.stubs import warmserve_pb2 as pb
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
    ToolMode,
)
from serve.tasks.constraints import Constraint, at_most_one
from serve.tasks.prompts import Input
from serve.tasks.sampling import SamplingParameters
from serve.tasks.validation import InvalidField, check_count, json_object, weigh_json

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
    if not (given := only_given(request, "prompt", "messages", "prompt_tokens")):
        raise InvalidArgument("The prompt is empty. Give prompt, messages or prompt_tokens")
    special = optional(request, "add_special_tokens")
    if request.messages:
        return Input("messages", await _chat(call, request), special)
    for name in _CHAT_FIELDS:
        if getattr(request, name):
            raise InvalidField(name, "needs messages")
    return Input(given, request.prompt or request.prompt_tokens, special)


async def _chat(call: Call, request: pb.GenerateRequest) -> Chat:
    check_count("messages", len(request.messages), "items", MAX_MESSAGES)
    check_count("tools", len(request.tools), "items", MAX_TOOLS)
    schemas = (tool.parameters.encode() for tool in request.tools)
    size = await call.offload(partial(weigh_json, "tools", schemas), call.size)
    call.reserve(size=size, what="its tools")
    variables = await call.read_json("template_arguments", request.template_arguments)
    named = (each for n, message in enumerate(request.messages) for each in _parts(n, message))
    parts = await read_values(call, "messages", named, MAX_PICTURES)
    return await call.offload(partial(_read_chat, request, variables, parts), call.size)


def _read_chat(
    request: pb.GenerateRequest, variables: dict[str, Any], parts: dict[str, Any]
) -> Chat:
    effort = one_of("reasoning_effort", request.reasoning_effort, get_args(ReasoningEffort))
    return Chat(
        [_message(n, each, parts) for n, each in enumerate(request.messages)],
        variables,
        [_tool(n, each) for n, each in enumerate(request.tools)],
        _tool_choice(request),
        cast(ReasoningEffort | None, effort),
        optional(request, "add_generation_prompt"),
        request.continue_final_message,
    )


def _parts(n: int, message: pb.ChatMessage) -> list[tuple[str, pb.ContentPart]]:
    return [(f"messages[{n}].parts[{m}]", part) for m, part in enumerate(message.parts)]


def _message(n: int, message: pb.ChatMessage, parts: dict[str, Any]) -> Message:
    if not message.role:
        raise InvalidField(f"messages[{n}].role", "is empty")
    if message.content and message.parts:
        raise InvalidField(f"messages[{n}]", "has both content and parts. Give one")
    return Message(
        message.role,
        [parts[field] for field, _ in _parts(n, message)] or message.content,
        message.name,
        message.reasoning_content,
        [ToolCall(each.id, each.name, each.arguments) for each in message.tool_calls],
        message.tool_call_id,
    )


def _tool(n: int, tool: pb.Tool) -> Tool:
    parameters = json_object(f"tools[{n}].parameters", tool.parameters or "{}")
    return Tool(tool.name, tool.description, parameters, tool.strict)


def _tool_choice(request: pb.GenerateRequest) -> ToolChoice:
    mode = one_of("tool_choice", request.tool_choice, get_args(ToolMode))
    if not request.tool_name:
        parallel = optional(request, "parallel_tool_calls") is not False
        return ToolChoice(
            cast(ToolMode, mode or "auto"), [*request.allowed_tools] or None, parallel
        )
    if request.allowed_tools:
        raise InvalidField("tool_name", "cannot be combined with allowed_tools")
    if mode not in (None, "required"):
        raise InvalidField("tool_name", f"cannot be combined with the tool_choice {mode}")
    return ToolChoice.named(request.tool_name)
