# Makes `failopen inject` a Helm 4 post-renderer. failopen must be on PATH.
apiVersion: v1
type: postrenderer/v1
name: failopen
version: 0.1.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: failopen
      args: [inject]
