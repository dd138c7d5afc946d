host: 0.0.0.0
port: 9001
HTTP-Port: 9000
local_sockets: false
revision: 3
head_timeout: 2m
grace_period: 10
max_message: 64MiB
max_queue_bytes: 1.5GB
max_connection_age: 1h
api_keys: first-example,second-example
admin_key: third-example
log_format: json
log_level: debug
slow_request: 250ms
threads: 4
models:
  - name: photos
    source: google/vit-base-patch16-224
    replicas: 2
    pooling: mean
    backend: native
    device: cpu
    warm: 1,8
    on_unwarmed: refuse
    max_batch: 16
    max_queue: 100
    cpus: 2
    gpus: 0
    memory: 2Gi
  - source: ./checkpoint
    scheme: w4a8
    skip: [blocks.1.out]
    kv_cache: 1GiB
    max_context: 256
    max_step_tokens: 64
    prefix_cache: false
    stream_interval: 0
    chat_template: "{{ messages[0].content }}"
    placement_timeout: 5m
    start_timeout: 2h
    hang_timeout: 90
    failover_timeout: 30
    drain_timeout: 60
  - name: ranker
    factory: torch.nn:Linear
    factory_args: {in_features: 128, out_features: 1}
    inputs: [{shape: [128], dtype: float32}]
    buckets: [1, 8, 32]
