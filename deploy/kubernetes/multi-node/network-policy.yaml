apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: engine
spec:
  podSelector:
    matchLabels: &ranks {app.kubernetes.io/name: kvkeeper, app.kubernetes.io/component: engine}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kvkeeper, app.kubernetes.io/component: scheduler}
      ports: [{port: 7411}]
    # The workers' collectives choose their own ports.
    - from:
        - podSelector: {matchLabels: *ranks}
    - ports: [{port: 7412}]
