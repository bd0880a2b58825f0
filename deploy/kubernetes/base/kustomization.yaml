apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gpu-claim.yaml, service.yaml, engine.yaml]
images:
  # Point this at the image that you have built and pushed.
  - {name: kvkeeper, newName: registry.example/kvkeeper, newTag: cuda}
