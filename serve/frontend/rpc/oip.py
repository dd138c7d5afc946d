"""inference.GRPCInferenceService: the Open Inference Protocol, as Triton's clients speak it."""

import asyncio
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import ClassVar

from serve.errors import NotFound, ServeError
from serve.frontend.access import Level
from serve.frontend.call import Origin
from serve.frontend.catalog import ServedModel
from serve.frontend.rpc.oip_infer import model_infer, signature
from serve.frontend.rpc.router import Send, Servicer
from serve.frontend.rpc.tensors import VERSION, Port
from serve.frontend.service import Service, forget_frames
from serve.stubs import open_inference_pb2 as pb
from serve.tasks.inputs import MAX_ROWS
from serve.tasks.validation import InvalidField, brief, json_object

_PLATFORM = "warmserve"


class OpenInference(Servicer):
    descriptor = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    protocol = "oip"
    levels: ClassVar = {
        "ServerLive": Level.PROBE,
        "ServerReady": Level.PROBE,
        "ModelReady": Level.PROBE,
        "RepositoryModelLoad": Level.ADMIN,
        "RepositoryModelUnload": Level.ADMIN,
    }

    def __init__(self, service: Service) -> None:
        self._service = service
        self._release = version("warmserve")

    async def ServerLive(
        self, request: pb.ServerLiveRequest, origin: Origin
    ) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(
        self, request: pb.ServerReadyRequest, origin: Origin
    ) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(ready=self._service.ready)

    async def ServerMetadata(
        self, request: pb.ServerMetadataRequest, origin: Origin
    ) -> pb.ServerMetadataResponse:
        extensions = ["classification", "model_configuration", "model_repository"]
        return pb.ServerMetadataResponse(
            name=_PLATFORM, version=self._release, extensions=extensions
        )

    async def ModelReady(
        self, request: pb.ModelReadyRequest, origin: Origin
    ) -> pb.ModelReadyResponse:
        ready = request.version in ("", VERSION) and self._service.model_is_ready(request.name)
        return pb.ModelReadyResponse(ready=ready)

    async def ModelMetadata(
        self, request: pb.ModelMetadataRequest, origin: Origin
    ) -> pb.ModelMetadataResponse:
        model = self._find(request.name, request.version)
        ports = signature(model.card)
        reply = pb.ModelMetadataResponse(name=model.name, versions=[VERSION], platform=_PLATFORM)
        for port in ports.inputs:
            reply.inputs.add(name=port.name, datatype=port.datatype, shape=port.input_shape)
        for port in ports.outputs:
            reply.outputs.add(name=port.name, datatype=port.datatype, shape=port.shape)
        return reply

    async def ModelConfig(
        self, request: pb.ModelConfigRequest, origin: Origin
    ) -> pb.ModelConfigResponse:
        model = self._find(request.name, request.version)
        ports = signature(model.card)
        config = pb.ModelConfig(name=model.name, platform=_PLATFORM, backend=_PLATFORM)
        config.model_transaction_policy.decoupled = ports.decoupled
        # These are the rows that one request may have, and `dims` then leave that dimension out.
        config.max_batch_size = 0 if ports.decoupled else MAX_ROWS
        first = 0 if ports.decoupled else 1
        for port in ports.inputs:
            config.input.add(
                name=port.name,
                data_type=_data_type(port),
                dims=port.input_shape[first:],
                optional=port.optional,
            )
        for port in ports.outputs:
            config.output.add(name=port.name, data_type=_data_type(port), dims=port.shape[first:])
        return pb.ModelConfigResponse(config=config)

    async def ModelInfer(
        self, request: pb.ModelInferRequest, origin: Origin
    ) -> pb.ModelInferResponse:
        _check_version(request.model_version)
        with self._service.admit(request.model_name, None, origin, request.id) as call:
            return await model_infer(call, request)

    async def ModelStreamInfer(
        self, requests: AsyncIterator[tuple[pb.ModelInferRequest, Origin]], send: Send
    ) -> None:
        writing = asyncio.Lock()  # gRPC takes one write at a time.

        async def reply(response: pb.ModelInferResponse, final: bool, error: str = "") -> None:
            response.parameters["triton_final_response"].bool_param = final
            message = pb.ModelStreamInferResponse(infer_response=response, error_message=error)
            async with writing:
                await send(message)

        async def answer(request: pb.ModelInferRequest, origin: Origin) -> None:
            try:
                _check_version(request.model_version)
                with self._service.admit(request.model_name, None, origin, request.id) as call:
                    last = await model_infer(call, request, lambda part: reply(part, False))
                    await reply(last, True)
            except ServeError as error:
                forget_frames(error)
                await reply(pb.ModelInferResponse(id=request.id), True, f"{error.code}: {error}")

        async with asyncio.TaskGroup() as answers:
            async for request, origin in requests:
                answers.create_task(answer(request, origin))
                del request  # It is freed with its answer, and not with the next request.
                # While the client reads nothing, neither do we, or refusals would pile up.
                async with writing:
                    pass

    async def RepositoryIndex(
        self, request: pb.RepositoryIndexRequest, origin: Origin
    ) -> pb.RepositoryIndexResponse:
        reply = pb.RepositoryIndexResponse()
        for status in self._service.catalog.statuses():
            if status.state == "ready" or not request.ready:
                reason = status.message if origin.is_admin else ""
                reply.models.add(
                    name=status.name, version=VERSION, state=status.state.upper(), reason=reason
                )
        return reply

    async def RepositoryModelLoad(
        self, request: pb.RepositoryModelLoadRequest, origin: Origin
    ) -> pb.RepositoryModelLoadResponse:
        for name in request.parameters:
            if name != "config":
                raise InvalidField("parameters", f"{brief(name)} is not supported, only config")
        config = request.parameters["config"]
        options = json_object("config", config.string_param or config.bytes_param or "{}")
        if not isinstance(source := options.pop("source", ""), str):
            raise InvalidField("source", f"must be a hub id or a folder, not {brief(source)}")
        await self._service.load(request.model_name, source, options)
        return pb.RepositoryModelLoadResponse()

    async def RepositoryModelUnload(
        self, request: pb.RepositoryModelUnloadRequest, origin: Origin
    ) -> pb.RepositoryModelUnloadResponse:
        await self._service.catalog.unload(request.model_name)
        return pb.RepositoryModelUnloadResponse()

    def _find(self, name: str, version: str) -> ServedModel:
        _check_version(version)
        return self._service.find(name)


def _check_version(version: str) -> None:
    if version not in ("", VERSION):
        raise NotFound(f"There is no version {brief(version)}. Every model has only {VERSION!r}")


def _data_type(port: Port) -> pb.DataType.ValueType:
    return pb.DataType.Value("TYPE_STRING" if port.datatype == "BYTES" else f"TYPE_{port.datatype}")
