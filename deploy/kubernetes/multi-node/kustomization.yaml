# One model over several nodes: a pod with a server and a worker for each rank, and one scheduler
# that reaches every server over TLS with a token. It takes two Secrets, kvkeeper-tls and
# kvkeeper-token: see docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, scheduler.yaml, network-policy.yaml]
patches:
  - path: ranks.yaml
  - path: service.yaml
images:
  # Point this at your engine. The demo does not span nodes.
  - {name: engine, newName: registry.example/engine, newTag: latest}
