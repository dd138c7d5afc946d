"""Every setting, once. Each is a flag, a `WARMSERVE_*` variable and a key of the config file."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field, SecretStr

from quant.options import BackendName, Device, OnUnwarmed, Pooling, Scheme, default_cache_dir


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ModuleInput(_Strict):
    shape: tuple[int, ...] = Field(description="Without the batch dimension.")
    dtype: str = "float32"


class ModelOptions(_Strict):
    """Settings that apply to every model, and that the config file can set for each one."""

    scheme: Scheme | None = Field(None, description="Default: w8a8, or a checkpoint's own.")
    backend: BackendName = Field("auto", description="auto takes the fastest correct one.")
    device: Device = Field("auto", description="auto takes a GPU where the cluster has one.")
    replicas: int = Field(1, ge=0, description="Copies of the model.")
    threads: int | None = Field(None, ge=1, description="Compute threads of each replica.")
    max_batch: int | None = Field(
        None, ge=1, description="Images in a batch (8), or streams that run at once (64)."
    )
    max_context: int | None = Field(None, ge=2, description="Tokens of a prompt and its answer.")
    max_step_tokens: int = Field(256, ge=1, description="Tokens computed in one step.")
    max_queue: int = Field(256, ge=1, description="Requests that may wait, for each frontend.")
    kv_cache: ByteSize | None = Field(None, description="Memory for the KV cache, such as 2GiB.")
    prefix_cache: bool = Field(True, description="Reuse the KV blocks of repeated prefixes.")
    warm: Literal["all", "none"] | tuple[int, ...] = Field(
        "all", description="Buckets compiled before the model is ready: all, none or SIZE,SIZE."
    )
    on_unwarmed: OnUnwarmed = Field("compile", description="What a shape with no graph gets.")
    skip: tuple[str, ...] = Field((), description="Patterns of layers that stay in float.")
    pooling: Pooling = Field("cls", description="How an image's tokens become its embedding.")
    chat_template: str | None = Field(None, description="A Jinja template, or a file with one.")


class ModelSettings(ModelOptions):
    """One served model: a hub id or folder in `source`, or a user's module from `factory`."""

    name: str
    source: str | None = None
    factory: str | None = Field(None, description="package.module:function; config file only.")
    factory_args: dict[str, Any] = Field(default_factory=dict)
    inputs: tuple[ModuleInput, ...] = ()
    buckets: tuple[int, ...] | None = None


class ServerSettings(_Strict):
    """Settings of one frontend process."""

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8001, ge=0, le=65535, description="The gRPC port.")
    http_port: int = Field(8000, ge=0, le=65535, description="The HTTP port.")
    ray_address: str | None = Field(None, description="A Ray cluster. Default: an embedded one.")
    cache_dir: Path = Field(default_factory=default_cache_dir, description="The disk cache.")
    api_keys: tuple[SecretStr, ...] = Field((), description="Bearer keys for inference.")
    admin_key: SecretStr | None = Field(None, description="The bearer key for admin calls.")
    tls_cert: Path | None = Field(None, description="A PEM certificate chain. Turns TLS on.")
    tls_key: Path | None = Field(None, description="Its private key.")
    tls_client_ca: Path | None = Field(None, description="Require clients signed by this CA.")
    max_message: ByteSize = Field(ByteSize(256 << 20), description="The largest request.")
    max_queue_bytes: ByteSize = Field(
        ByteSize(1 << 30), description="Bytes that may wait for a model."
    )
    max_connection_age: float | None = Field(
        None, gt=0, description="Seconds after which gRPC clients are asked to reconnect."
    )
    grace_period: float = Field(30.0, ge=0, description="Seconds to finish requests on SIGTERM.")
    slow_request: float = Field(2.0, gt=0, description="Log requests slower than these seconds.")
    log_format: Literal["text", "json"] = Field("text", description="The format of log lines.")
    otlp_endpoint: str | None = Field(None, description="Where to send OpenTelemetry traces.")
