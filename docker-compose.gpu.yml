# The server and the worker get the same GPU: the first, or the index or UUID in $GPU.
x-gpu: &gpu
  build: {target: cuda}
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            device_ids: ["${GPU:-0}"]
            capabilities: [gpu]

services:
  server:
    <<: *gpu
    image: kvkeeper-server:cuda
    pull_policy: build
    environment:
      KVKEEPER_DEVICE: cuda

  worker:
    <<: *gpu
    image: kvkeeper-worker:cuda
    pull_policy: build
