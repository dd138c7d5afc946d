mode: standalone
image:
  registry: ''
  repository: warmserve
  tag: ''
  digest: ''
  pullPolicy: IfNotPresent
  pullSecrets: []
models:
- name: vit
  source: google/vit-base-patch16-224
settings:
  log_format: json
  max_connection_age: 2m
gpus: 0
gpuResource: nvidia.com/gpu
startupSeconds: 1800
unlistSeconds: 10
drainSeconds: 60
standalone:
  replicas: 1
  resources:
    limits:
      cpu: 4
      memory: 8Gi
cluster:
  revision: null
  frontend:
    replicas: 2
    autoscaling:
      enabled: true
      minReplicas: 2
      maxReplicas: 8
      cpuPercent: 60
    resources:
      requests:
        cpu: 1
        memory: 2Gi
      limits:
        memory: 4Gi
  head:
    resources:
      requests:
        cpu: 500m
        memory: 2Gi
      limits:
        memory: 2Gi
  worker:
    replicas: 2
    resources:
      limits:
        cpu: 4
        memory: 8Gi
service:
  type: ClusterIP
  grpcPort: 8001
  httpPort: 8000
  annotations: {}
volumes:
  models: {}
  cache: {}
  sharedMemory: 256Mi
secrets:
  apiKeys: {}
  adminKey: {}
  metricsKey: {}
  hubToken: {}
  rayToken: {}
tls:
  secretName: ''
  clientAuth: false
networkPolicy:
  enabled: true
  from: []
disruptionBudget:
  enabled: true
  protectHead: false
monitoring:
  operator: auto
  labels: {}
  interval: 15s
  tlsConfig: {}
  alerts:
    disabled: []
    thresholds: {}
  dashboard:
    enabled: true
    labels:
      grafana_dashboard: '1'
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
serviceAccountAnnotations: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
