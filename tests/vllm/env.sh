# Source this from the project's root before running vLLM without a GPU.

# vLLM reports no usage, and looks for no address other than loopback.
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo

# Its GPU model runner runs on the CPU, with Triton kernels interpreted.
export VLLM_TARGET_DEVICE=cpu CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 VLLM_CPU_OMP_THREADS_BIND=nobind

# For --worker-cls tests.vllm.on_cpu.Worker.
export PYTHONPATH="$PWD"

# The venv is installed without bytecode, so Python must keep what it compiles.
unset PYTHONDONTWRITEBYTECODE
