# Two containers that each asked for nvidia.com/gpu would get two GPUs. A claim belongs to the pod,
# and every container that names it sees the same one.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: kvkeeper-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: gpu.nvidia.com}
